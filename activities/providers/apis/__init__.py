"""A request writer and a reply parser for each model API."""
