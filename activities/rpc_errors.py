"""Interpret Temporal's RPC errors."""

from temporalio.api.errordetails.v1 import NamespaceNotFoundFailure
from temporalio.service import RPCError, RPCStatusCode


def is_not_found(error: RPCError) -> bool:
    """Whether the run, task or schedule that was asked for does not exist.

    A server with a slow database also answers NOT_FOUND, for the namespace. That error is transient,
    and gives False.
    """
    return error.status == RPCStatusCode.NOT_FOUND and not any(
        detail.Is(NamespaceNotFoundFailure.DESCRIPTOR) for detail in error.grpc_status.details
    )
