"""Finds a trial's metrics in what it prints or writes, with no change to its command.

Read meter.py first. It collects the values that lines.py and tensorboard.py parse.
"""
