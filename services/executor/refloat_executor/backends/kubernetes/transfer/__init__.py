"""Moves files into and out of pods."""
