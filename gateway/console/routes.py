"""The console's pages and assets."""

from fastapi import APIRouter
from fastapi.responses import RedirectResponse

from perdure.sdk.runtime import AsyncAgentRuntime


def router(runtime: AsyncAgentRuntime) -> APIRouter:
    """Serve `/` and `/console/…`. The app that mounts it checks hosts, origins and credentials."""
    routes = APIRouter(include_in_schema=False)

    @routes.get("/")
    async def home() -> RedirectResponse:
        return RedirectResponse("/console/")

    return routes
