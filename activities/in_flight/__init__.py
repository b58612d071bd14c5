"""Work in flight, which belongs to the worker and outlives the attempts that Temporal gives up on."""
