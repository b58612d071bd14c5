"""Test agents on a real Temporal server, with only the model scripted.

The pytest fixtures `perdure_runtime`, `perdure_env` and `model_server` need no import.
"""

from perdure.sdk.recordings import Recording
from perdure.sdk.testing.regression import Divergence, rerun
from perdure.sdk.testing.replay import ReplayError, replay
from perdure.sdk.testing.script import ScriptedModel, Turn, calls, fails, raw, says, scripted, stalls
from perdure.sdk.testing.server import ModelServer

__all__ = [
    "Divergence",
    "ModelServer",
    "Recording",
    "ReplayError",
    "ScriptedModel",
    "Turn",
    "calls",
    "fails",
    "raw",
    "replay",
    "rerun",
    "says",
    "scripted",
    "stalls",
]
