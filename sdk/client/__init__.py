"""The runtime and its handles: start, follow, steer and remove runs."""
