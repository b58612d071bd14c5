"""Fetch a pinned program from conda-forge into the user's cache, once."""

import asyncio
import shutil
import sys
from pathlib import Path

import platformdirs

from perdure.activities.redaction import scrub_error
from perdure.activities.storage.background import in_background
from perdure.core.errors import ConfigurationError

_FETCH_SECONDS = 900


def conda_program(package: str, version: str, program: str, *, advice: str = "") -> Path:
    """Return the path of a package's program, blocking while this or another process fetches it."""
    cache = platformdirs.user_cache_path("perdure")
    prefix = cache / f"{package}-{version}"
    path, complete = prefix / "bin" / program, prefix / ".complete"
    if complete.exists() and path.exists():
        return path

    from filelock import FileLock

    try:
        cache.mkdir(parents=True, exist_ok=True)
        print(f"Fetching {package} {version} from conda-forge into {cache} (once)...", file=sys.stderr)
        with FileLock(f"{prefix}.lock", timeout=_FETCH_SECONDS):
            if not (complete.exists() and path.exists()):
                shutil.rmtree(prefix, ignore_errors=True)
                spec = f"{package}=={version}"
                # The caller's thread may already be running an event loop.
                in_background(lambda: asyncio.run(_install(spec, prefix))).result()
                complete.touch()
    except Exception as error:
        cause = scrub_error(str(error)).strip() or type(error).__name__
        raise ConfigurationError(
            f"Cannot fetch {package} {version} from conda-forge into {cache}: {cause}. {advice}".strip()
        ) from None
    return path


async def _install(spec: str, prefix: Path) -> None:
    import rattler

    downloads = prefix / ".downloads"
    async with asyncio.timeout(_FETCH_SECONDS):
        records = await rattler.solve(
            ["conda-forge"],
            [spec],
            gateway=rattler.Gateway(cache_dir=downloads / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, prefix, cache_dir=downloads / "packages", show_progress=False)
    shutil.rmtree(downloads, ignore_errors=True)
