"""The life of an attempt, whichever back end runs it."""
