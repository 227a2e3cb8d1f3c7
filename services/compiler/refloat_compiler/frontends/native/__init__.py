"""The front end for Refloat's own format."""
