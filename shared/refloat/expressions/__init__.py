"""The expression languages that a plan can evaluate."""
