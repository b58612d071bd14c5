"""The search attribute that spares the approval inbox from reading every open run.

A run has it as true while it waits for a person, and as false otherwise. A run that lacks it may be
waiting or not, so the inbox reads that run's memo. Forgetting to set it thus loses no approval.
"""

from temporalio.common import SearchAttributeKey, SearchAttributePair, TypedSearchAttributes

from perdure.core import names

WAITING = SearchAttributeKey.for_bool(names.WAITING_ATTRIBUTE)


def at_start(indexed: bool) -> TypedSearchAttributes | None:
    """The search attributes to start a run with, given its `RunOptions.indexed`."""
    return TypedSearchAttributes([SearchAttributePair(WAITING, False)]) if indexed else None
