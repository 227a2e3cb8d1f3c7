"""Finds a trial's metrics in what it prints or writes, with no change to its command."""
