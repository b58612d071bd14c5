"""The kinds of function a worker can run."""
