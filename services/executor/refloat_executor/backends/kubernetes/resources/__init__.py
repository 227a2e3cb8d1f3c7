"""Runs any Kubernetes resource as an attempt."""
