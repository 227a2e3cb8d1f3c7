"""The front end for Flyte. Start at `pipeline.py`.

It reads the JSON that refloat/steps/flyte writes from a user's Python, so it needs no flytekit.
"""
