"""Finds metrics in what a task prints or writes.

reports.py reads those that any task reports. meter.py collects a trial's, with no change to its
command, from the values that lines.py and tensorboard.py parse.
"""
