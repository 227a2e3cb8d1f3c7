"""The front end for Katib Experiments. Read `pipeline.py` first.

`study.py` reads what to search, `trial.py` what each trial runs, and `gjson.py` its conditions.
"""
