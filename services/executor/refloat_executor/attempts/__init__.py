"""The life of an attempt, whichever back end runs it.

Read runner.py first: it takes an attempt from its claim to its ack, and calls the other modules on
the way. backend.py says what a back end must provide, and context.py what a back end is given.
"""
