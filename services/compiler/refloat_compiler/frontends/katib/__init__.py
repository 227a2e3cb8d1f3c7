"""The front end for Katib Experiments."""
