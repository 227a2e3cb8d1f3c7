"""The sandbox for tasks that were written for a container."""
