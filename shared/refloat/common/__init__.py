"""Small tools that every other layer uses."""
