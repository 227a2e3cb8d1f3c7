"""Functions of the plan that give what Go, and the Go libraries that Argo uses, would give.

They are reached through operators.py. Plans are journalled, so none ever changes its meaning.
"""
