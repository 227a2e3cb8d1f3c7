"""The store of artifacts, logs and cache entries."""
