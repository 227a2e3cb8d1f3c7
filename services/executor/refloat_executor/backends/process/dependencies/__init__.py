"""Finds what a process's result depends on besides the plan, for the cache and for a resume.

Read digests.py first. words.py extracts names from commands and scripts, and pythons.py examines
Python interpreters.
"""
