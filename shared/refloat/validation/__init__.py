"""Checks on a plan that need no cluster."""
