"""Decide what follows a failed model call: another attempt and when, or the end."""

import math
import time

from temporalio.exceptions import ApplicationError

from perdure.activities import backoff
from perdure.activities.attempts import Attempt, failure, safe_error_text
from perdure.activities.providers.pacing import Deferred
from perdure.core.activity_io import ModelCall
from perdure.core.model import ModelFailure
from perdure.core.usage import Usage

ATTEMPTS, ATTEMPTS_BEFORE_A_FALLBACK, ATTEMPTS_AFTER_A_MISTAKE = 6, 2, 3
"""`ATTEMPTS` bounds those that may be billed, and those to an address that has never answered."""
MAX_WAIT_WITH_FALLBACK = 10
"""In seconds. If the wait would be longer and there is a fallback model, that takes over."""

_LONGEST_BACKOFF_SECONDS = 30
_HONOURED_SECONDS = 15 * 60
"""A wait up to this long that the provider asks for is taken, even if it ends after the time for retries."""


class TryWithout(ModelFailure):
    """The provider refused the request, and the next attempt leaves out some of its content."""


def retry_or_fail(error: ModelFailure, call: ModelCall, attempt: Attempt, seconds: float) -> ApplicationError:
    """Retry with backoff for up to `seconds`, never sooner than the provider asked, or else fail for good."""
    if error.usage:
        attempt.update(usage=error.usage + (attempt.details.usage or Usage()))
    if isinstance(error, TryWithout):
        return attempt.retry(str(error), error.kind, 0)
    if not error.retryable:
        return _final(str(error), error, attempt)
    if isinstance(error, Deferred):
        return _deferred(error, call, attempt)
    attempt.update(
        is_addressed=attempt.details.is_addressed or call.has_answered or not error.may_be_misaddressed
    )
    tries, asked = attempt.details.raised + 1, error.retry_after or 0
    if tries >= _allowed(error, call, attempt):
        return _final(f"{error} (gave up after {tries} attempts)", error, attempt)
    if error.kind == "model_mistake":
        attempt.update(mistake=safe_error_text(str(error))[:1_000], mistakes=attempt.details.mistakes + 1)
        return attempt.retry(str(error), error.kind, asked)
    attempt.update(retry_until=attempt.details.retry_until or time.time() + seconds)
    left = attempt.details.retry_until - time.time()
    if left <= 0:
        why = f"gave up after {tries} attempts in {seconds:g} s; PERDURE_RETRY_SECONDS sets that time"
        return _final(f"{error} ({why})", error, attempt)
    if asked > max(left, _HONOURED_SECONDS) or (asked > MAX_WAIT_WITH_FALLBACK and call.has_fallback):
        why = f"it asks for a wait of {asked:.0f} s, which is over the retry budget"
        return _final(f"{error} ({why})", error, attempt)
    delay = asked + backoff.delay(tries - 1, 0.5, _LONGEST_BACKOFF_SECONDS)
    return attempt.retry(str(error), error.kind, max(asked, min(delay, left)))


def _allowed(error: ModelFailure, call: ModelCall, attempt: Attempt) -> float:
    """How many attempts a call gets, if its latest one failed this way."""
    usage = attempt.details.usage
    if call.has_fallback:
        return ATTEMPTS_BEFORE_A_FALLBACK
    if error.kind == "model_mistake":
        return 0 if attempt.details.mistakes + 1 >= ATTEMPTS_AFTER_A_MISTAKE else math.inf
    is_costly = bool(error.usage and usage and usage.requests >= ATTEMPTS)
    return ATTEMPTS if is_costly or not attempt.details.is_addressed else math.inf


def _deferred(error: Deferred, call: ModelCall, attempt: Attempt) -> ApplicationError:
    """A wait in a queue is no failed attempt, and while the queue moves it uses up no time."""
    wait, until = error.retry_after or 0, attempt.details.retry_until
    if until and error.is_answering:
        attempt.update(retry_until=until + wait)
    elif until and until < time.time():
        return _final(f"{error} (gave up, since it has refused every request for long)", error, attempt)
    if call.has_fallback and error.is_limited and wait > MAX_WAIT_WITH_FALLBACK:
        return _final(str(error), error, attempt)
    return attempt.decline(str(error), wait)


def _final(text: str, error: ModelFailure, attempt: Attempt) -> ApplicationError:
    """The failure, with the usage of all attempts, since there is no reply to carry it."""
    final, usage = failure(text, error.kind), attempt.details.usage
    if lost := attempt.details.lost:
        usage = Usage(requests=lost, lost_requests=lost) + (usage or Usage())
    if not usage:
        return final
    return ApplicationError(
        final.message, usage, type=final.type, non_retryable=True, category=final.category
    )
