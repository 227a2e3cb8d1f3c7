"""Refloat's own HTTP API, under /api/v1. Read `runs.py` and `commands.py` first.

The docstrings of the routes and their models are shown to users, in /openapi.json.
"""
