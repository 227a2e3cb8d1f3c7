"""Reads YAML and JSON so that each problem can name its line."""
