"""Helpers that several test files share. Read pipelines.py and cli.py first."""
