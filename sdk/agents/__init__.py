"""The agent classes that users instantiate."""
