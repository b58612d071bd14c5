"""Check that recorded runs replay on the installed workflow code. No model, tool or server is called."""

import asyncio
import os
from typing import Any, Unpack

from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer, UnsandboxedWorkflowRunner

from perdure.activities.storage.background import in_background
from perdure.activities.storage.blobs import Blobs
from perdure.core import names
from perdure.core.errors import PerdureError
from perdure.sdk.history.export import Recording
from perdure.worker.connection import core_runtime
from perdure.worker.converter import data_converter, keyring
from perdure.worker.pool import WORKFLOWS
from perdure.worker.settings import Settings, SettingsOptions

Replayable = Recording | WorkflowHistory | str | os.PathLike[str] | dict[str, Any]


class ReplayError(PerdureError, AssertionError):
    """A history does not replay, so an open run in that state could not continue on this version."""


def replay(history: Replayable, **settings: Unpack[SettingsOptions]) -> int:
    """Check that a recorded run replays on this version of Perdure, without calling models or tools.

    `history` is `handle.history()`, a file from `perdure export`, or a Temporal history. Returns the
    number of histories replayed, or raises `ReplayError`. `settings` are those of a runtime, of which
    only `encryption_keys` and `payload_store` matter here.
    """
    # On a thread of its own, since the caller may be inside an event loop.
    return in_background(lambda: asyncio.run(_replay(as_recording(history), Settings(**settings)))).result()


def as_recording(history: Replayable) -> Recording:
    """Convert a history, a dict, JSON text or a file's path to a `Recording`."""
    if isinstance(history, Recording):
        return history
    if isinstance(history, WorkflowHistory):
        return Recording(history.workflow_id, [history], {})
    if isinstance(history, dict) or (isinstance(history, str) and history.lstrip().startswith("{")):
        return Recording.from_json(history)
    return Recording.load(history)


def blobs_of(recording: Recording, settings: Settings) -> Blobs:
    """The recording's own payloads or, for a bare history that has none, the configured payload store."""
    store, keys = settings.payload_store or settings.home / "payloads", keyring(settings)
    return Blobs.holding(recording.payloads, keys) if recording.payloads else Blobs.at(store, keys)


async def _replay(recording: Recording, settings: Settings) -> int:
    converter = data_converter(settings, blobs_of(recording, settings))
    replayer = Replayer(
        workflows=WORKFLOWS,
        data_converter=converter,
        workflow_runner=UnsandboxedWorkflowRunner(),
        runtime=core_runtime(settings),
        build_id="perdure",
    )
    for history in recording.histories:
        for event in history.events[:1]:  # Report a missing encryption key as that, not as a failed replay.
            memo = event.workflow_execution_started_event_attributes.memo.fields
            if names.LABEL_MEMO in memo:
                await converter.decode([memo[names.LABEL_MEMO]])
        try:
            await replayer.replay_workflow(history)
        except Exception as error:
            raise ReplayError(f"The history of {history.workflow_id} does not replay: {error}") from None
    return len(recording.histories)
