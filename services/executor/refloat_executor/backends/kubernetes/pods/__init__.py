"""Builds, reads and removes pods."""
