"""Proposes a search's trials. It keeps nothing: each request carries the trials so far."""
