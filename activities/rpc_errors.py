"""Tell something that does not exist from a server that only says so."""

from temporalio.api.errordetails.v1 import NamespaceNotFoundFailure
from temporalio.service import RPCError, RPCStatusCode


def is_not_found(error: RPCError) -> bool:
    """Whether the run, task or schedule that was asked for does not exist.

    A server whose database is slow to answer reports its namespace as not found. That passes.
    """
    return error.status == RPCStatusCode.NOT_FOUND and not any(
        detail.Is(NamespaceNotFoundFailure.DESCRIPTOR) for detail in error.grpc_status.details
    )
