"""Turns the facts of a failure into a verdict, and holds delayed events until they are due."""
