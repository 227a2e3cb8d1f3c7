"""The retry service turns the facts of a failure into a verdict, and delivers timers when due.

`builtin_rules` is the table of failures that Refloat recognises, and `judge` applies it together
with a task's budgets.
"""
