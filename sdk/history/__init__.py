"""Read runs from Temporal. Nothing here needs a worker."""
