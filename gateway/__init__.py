"""HTTP: the Conductor-compatible API and the web console."""
