"""Run the behaviour tests under production conditions, or on a given server. See docs/chaos.md."""
