"""Runs a task as a pod."""
