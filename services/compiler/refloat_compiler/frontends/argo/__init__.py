"""The front end for Argo Workflows."""
