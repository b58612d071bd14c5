"""Replay a recording without assuming how often its runs continued as new."""

from perdure.testing import replay


def runs_replayed(recording, **settings):
    """Replay every history, and return the number of runs, sub-agents included, that they belong to."""
    assert replay(recording, **settings) == len(recording.histories)
    return len({history.workflow_id for history in recording.histories})
