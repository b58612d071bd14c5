"""The embedded Temporal server, which processes with one home directory share."""
