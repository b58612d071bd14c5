"""Worker processes, the Temporal connection and the embedded server."""
