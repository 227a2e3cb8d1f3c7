"""The messages that clients and services exchange."""
