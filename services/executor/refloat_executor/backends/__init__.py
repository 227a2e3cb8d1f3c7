"""The back ends, which run attempts as local processes or on Kubernetes.

Each implements the protocols in attempts/backend.py. Read that file first.
"""
