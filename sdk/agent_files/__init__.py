"""Agents from YAML and JSON files."""
