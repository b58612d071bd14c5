"""`perdure gc`: remove the payload files that nothing refers to."""

import os
from typing import Annotated

import typer

from perdure.cli.connect import client
from perdure.cli.options import Json
from perdure.cli.terminal import output
from perdure.core.errors import StoreError


def gc(
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List what would go, and change nothing.")
    ] = False,
    older_than: Annotated[
        str, typer.Option(metavar="TIME", help="Keep what was written within this time. At least 10m.")
    ] = "1d",
    unmarked: Annotated[
        bool,
        typer.Option(
            "--unmarked", help="Include folders that name no namespace. Only if no other uses the store."
        ),
    ] = False,
    as_json: Json = False,
) -> None:
    """Remove the payload files that nothing refers to.

    These are left by runs that the namespace's retention has removed. Workers and clients can keep running.
    """
    with client() as runtime:
        _require_directory()
        report = runtime.gc(dry_run=dry_run, older_than=older_than, unmarked=unmarked)
    if as_json:
        return output.print_json(report)
    for name in report.removed if dry_run else ():
        output.say(name)
    output.say(
        f"{'Would remove' if dry_run else 'Removed'} {output.count(len(report.removed), 'folder')} and "
        f"{output.count(report.files, 'file')}, {report.bytes / 1e6:,.1f} MB."
    )
    for number, reason in (
        (report.in_use, "in use"),
        (report.recent, f"written to within {older_than}"),
        (report.foreign, "of other namespaces"),
        (report.unmarked, "with no namespace's mark. If no other namespace uses this store, add --unmarked"),
    ):
        if number:
            output.say(f"Kept {output.count(number, 'folder')} {reason}.")


def _require_directory() -> None:
    """Raise if the store is a directory that does not exist. The default one is made by its first write."""
    from perdure.worker.converter import open_blobs
    from perdure.worker.settings import Settings

    settings = Settings()
    location = open_blobs(settings).location
    if settings.payload_store and os.path.isabs(location) and not os.path.exists(location):
        raise StoreError(
            f"The payload store {location} does not exist. Set PERDURE_PAYLOAD_STORE to the store that the "
            "workers use, and check that it is mounted."
        )
