"""Runs one attempt on a back end, and reports what it saw. It holds no policy."""
