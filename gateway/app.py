"""Put the gateway together: the guards, the wire's routes, the console and the worker."""

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline
from starlette.middleware.cors import CORSMiddleware

from perdure.gateway import console
from perdure.gateway.access import Access
from perdure.gateway.bodies import BodyLimits
from perdure.gateway.errors import explain_errors
from perdure.gateway.settings import GatewaySettings
from perdure.sdk.runtime import AsyncAgentRuntime


def create_app(runtime: AsyncAgentRuntime, settings: GatewaySettings | None = None) -> FastAPI:
    """The gateway as an ASGI app, for the runtime's own event loop. The caller shuts the runtime down."""
    settings = settings or GatewaySettings()
    app = FastAPIOffline(title="Perdure gateway", redoc_url=None, static_url="/docs/assets")
    explain_errors(app)
    app.include_router(console.router(runtime))
    # The last one added sees a request first.
    app.add_middleware(BodyLimits, max_bytes=int(settings.max_body_mb * 2**20))
    app.add_middleware(Access, settings=settings)
    if settings.origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=settings.origins, allow_methods=["*"], allow_headers=["*"]
        )
    return app
