"""Turns source text into a validated plan, or into every problem that it has."""
