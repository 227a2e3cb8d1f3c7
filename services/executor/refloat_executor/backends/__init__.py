"""The places where an attempt can run."""
