"""A run as users see it, built from its events."""
