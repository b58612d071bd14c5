"""Parse cron expressions, intervals and time zones into Temporal's schedule types."""

import re
import zoneinfo
from collections.abc import Sequence
from datetime import timedelta
from difflib import get_close_matches

from temporalio.client import ScheduleIntervalSpec, ScheduleOverlapPolicy, SchedulePolicy, ScheduleSpec

from perdure.core.base import Frozen
from perdure.core.errors import DefinitionError

Duration = timedelta | float | str
"""A `timedelta`, seconds, or text such as `90s`, `15 minutes` or `1h30m`."""

_UNITS = {"s": 1, "m": 60, "h": 3_600, "d": 86_400, "w": 604_800}
_PART = re.compile(
    r"(\d{1,12}(?:\.\d+)?)\s*(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?|w(?:eeks?)?)"
    r"(?![a-z])\s*"
)
_LONGEST_SECONDS = 3_660 * 86_400
_SHORTHANDS = ("@hourly", "@daily", "@midnight", "@weekly", "@monthly", "@yearly", "@annually")
_MONTH_DAYS = {"2": 29, "feb": 29} | dict.fromkeys(("4", "6", "9", "11", "apr", "jun", "sep", "nov"), 30)


_OVERLAPS = {
    "skip": ScheduleOverlapPolicy.SKIP,
    "queue": ScheduleOverlapPolicy.BUFFER_ONE,
    "allow": ScheduleOverlapPolicy.ALLOW_ALL,
}


class Timetable(Frozen):
    """When a schedule fires, as the user wrote it: `cron` expressions in a `timezone`, or an interval."""

    cron: tuple[str, ...] = ()
    every: timedelta | None = None
    timezone: str = "UTC"

    def spec(self) -> ScheduleSpec:
        return ScheduleSpec(
            cron_expressions=[part for line in self.cron for part in _as_temporal_reads(line)],
            intervals=[ScheduleIntervalSpec(self.every)] if self.every else [],
            time_zone_name=self.timezone,
        )


def timetable(cron: str | Sequence[str] | None, every: Duration | None, timezone: str | None) -> Timetable:
    """Validate the arguments of a schedule. Exactly one of `cron` and `every` must be given."""
    if bool(cron) == (every is not None):
        raise DefinitionError('A schedule needs one of `cron` and `every`, such as "0 9 * * 1-5" or "15m".')
    if every is not None:
        if timezone:
            raise DefinitionError("`every` takes no time zone. For a time of day, use `cron`.")
        return Timetable(every=duration(every, "every"))
    lines = cron if isinstance(cron, list | tuple) else [cron]
    return Timetable(cron=tuple(map(_cron, lines)), timezone=_zone(timezone or "UTC"))


def schedule_policy(overlap: str, catch_up: Duration) -> SchedulePolicy:
    """The policy for a run that falls due while the previous one is open, or while Temporal is down."""
    if overlap not in _OVERLAPS:
        raise DefinitionError(f"`overlap` is {overlap!r}. Use one of {', '.join(_OVERLAPS)}.")
    return SchedulePolicy(_OVERLAPS[overlap], duration(catch_up, "catch_up", least=10))


def duration(given: Duration, name: str, *, least: int = 1) -> timedelta:
    """Parse the argument called `name` as whole seconds, from `least` seconds up to ten years."""
    seconds = 0.0
    if isinstance(given, timedelta):
        seconds = given.total_seconds()
    elif type(given) in (int, float):
        seconds = float(given)
    elif isinstance(given, str) and not _PART.sub("", text := given.strip().lower()):
        seconds = round(sum(float(number) * _UNITS[unit[0]] for number, unit in _PART.findall(text)), 3)
    if not least <= seconds <= _LONGEST_SECONDS or seconds % 1:
        raise DefinitionError(
            f"`{name}` must be whole seconds from {least} s to ten years, written with a unit as in "
            f'"90s", "15m", "1h30m" or "2d". It is {given!r}.'
        )
    return timedelta(seconds=seconds)


def spelled(length: timedelta) -> str:
    """Format a duration as text that `duration` accepts, such as `1h30m`."""
    left, parts = int(length.total_seconds()), []
    for unit in "dhms":
        count, left = divmod(left, _UNITS[unit])
        parts += [f"{count}{unit}"] * bool(count)
    return "".join(parts)


def _cron(line: object) -> str:
    fields = line.split() if isinstance(line, str) else []
    text = " ".join(fields)
    if text.lower() in _SHORTHANDS:
        return text.lower()
    if len(fields) != 5 or not re.fullmatch(r"[A-Za-z0-9*?/, -]+", text):
        raise DefinitionError(
            f"`cron` is {str(line)[:100]!r}. Write five fields (minute, hour, day, month, weekday) or one of "
            f"{', '.join(_SHORTHANDS)}. For seconds use `every`, and for a zone `timezone`."
        )
    day, month, weekday = fields[2:]
    if day.isdecimal() and int(day) > _MONTH_DAYS.get(month.lower().lstrip("0"), 99) and weekday in "*?":
        raise DefinitionError(f"`cron` is {text!r}, which never comes: that month has no day {day}.")
    return text


def _as_temporal_reads(line: str) -> list[str]:
    """Split a cron line that has both a day and a weekday: cron fires on either, Temporal on both."""
    if line.startswith("@"):
        return [line]
    minute, hour, day, month, weekday = line.replace("?", "*").split()
    either = not day.startswith("*") and not weekday.startswith("*")
    days = [(day, "*"), ("*", weekday)] if either else [(day, weekday)]
    return [f"{minute} {hour} {of_month} {month} {of_week}" for of_month, of_week in days]


def _zone(given: object) -> str:
    name = str(given).strip()
    known = {zone.lower(): zone for zone in zoneinfo.available_timezones()}
    if not known or name.lower() in known:  # Without a local tz database, Temporal checks the name.
        return known.get(name.lower(), name)
    cities = {zone.rpartition("/")[2]: zone for zone in known}
    close = get_close_matches(name.lower().rpartition("/")[2].replace(" ", "_"), cities, n=1, cutoff=0.8)
    example = known[cities[close[0]]] if close else "Europe/Paris"
    raise DefinitionError(f"There is no time zone {name[:100]!r}. Use an IANA name, such as {example}.")
