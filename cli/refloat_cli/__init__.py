"""The `refloat` command, and the embedded mode in which it runs everything itself."""
