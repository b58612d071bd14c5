"""Name the project that an agent is defined in. That name is the default of `PERDURE_APP`."""

import re
import sys
import tomllib
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import FrameType

_VERSION = r"(v\d+(\.\d+)*|\d+(\.\d+)+|\d[\dt_:.-]{5,}z?|(?=[a-f]*\d)[0-9a-f]{7,40})"
_RELEASE_FOLDER = re.compile(
    rf"src|current|blue|green|\d+|{_VERSION}|(release|deploy|deployment|build|version)s?([-_.]?(\d+|{_VERSION}))?"
)
_RELEASE_SUFFIX = re.compile(rf"([-_.]({_VERSION}|old|new|blue|green))+$")
_COMMON_FOLDER = re.compile(r"(app|api|agent|backend|bot|code|main|python|server|service|worker|web)s?")
"""Names that say nothing of whose project it is, so the folder above is named too."""
_ORIGIN = re.compile(r'\[remote "origin"\][^\[]*?url\s*=\s*\S*?([\w.-]+?)(\.git)?/?\s*$', re.MULTILINE)


def calling_folder() -> Path | None:
    """The folder of the user's code that led to this call. None for a prompt, a notebook or the CLI."""
    frame: FrameType | None = sys._getframe()
    while frame and not (module := frame.f_globals.get("__name__", "")).startswith("perdure.cli"):
        if module.partition(".")[0] not in ("perdure", "dataclasses", "copy", "typing"):
            return Path(file).absolute().parent if (file := frame.f_globals.get("__file__")) else None
        frame = frame.f_back
    return None


def project_name(folder: Path, local_root: Path | None = None) -> str:
    """A name for the code in `folder` that stays the same when it is deployed somewhere else.

    It is the name in the nearest `pyproject.toml`, or of the nearest git repository's origin, followed by
    the path to the code within that. Failing both it is the name of the package or the folder, without
    any release number. Code below `local_root`, which has a Temporal server to itself, is called `local`.
    """
    folder = folder.resolve()
    if "site-packages" in folder.parts[:-1]:
        return _joined([folder.parts[folder.parts.index("site-packages") + 1]])
    top = root = folder
    while (root / "__init__.py").exists() and root != root.parent:
        top, root = root, root.parent
    for base in (folder, *folder.parents):
        if name := "local" if base == local_root else _declared_in(base):
            return _joined([name, *_lasting(root.parts[len(base.parts) :])])
    path = _lasting(top.parts[1:]) or [top.name]
    own = max((index for index, part in enumerate(path) if not _COMMON_FOLDER.fullmatch(part)), default=0)
    return _joined(path[own:])


def is_same_project(owner: str, project: str, local_root: Path | None) -> bool:
    """Whether a claim by `owner` covers `project`.

    On a project's own server, that includes a folder inside the other, and one that has been renamed.
    """
    if not (local_root and owner.partition("/")[0] == project.partition("/")[0] == "local"):
        return owner == project
    folders = [local_root]
    for part in owner.split("/")[1:]:
        below = (each for folder in folders for pattern in ("*/", "src/*/") for each in folder.glob(pattern))
        folders = [each for each in below if _joined(_lasting([each.name])) == part]
    return not folders or f"{owner}/".startswith(f"{project}/") or project.startswith(f"{owner}/")


def _declared_in(folder: Path) -> str:
    with suppress(OSError, ValueError, LookupError, TypeError):
        declared = tomllib.loads((folder / "pyproject.toml").read_text("utf-8-sig"))
        return str((declared.get("project") or declared["tool"]["poetry"])["name"])
    with suppress(OSError, ValueError):
        return found[1] if (found := _ORIGIN.search((folder / ".git/config").read_text())) else ""
    return ""


def _lasting(parts: Iterable[str]) -> list[str]:
    """Folder names without those, or the ends of those, that change from one release to the next."""
    return [
        _RELEASE_SUFFIX.sub("", part.lower()) for part in parts if not _RELEASE_FOLDER.fullmatch(part.lower())
    ]


def _joined(parts: Iterable[str]) -> str:
    parts = (unicodedata.normalize("NFC", part) for part in parts)
    return "/".join(re.sub(r"[\W_]+", "-", part).strip("-").lower() or "app" for part in parts)[:100]
