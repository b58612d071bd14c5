"""The web console: runs, their transcripts, and the approval inbox."""

from perdure.gateway.console.routes import router

__all__ = ["router"]
