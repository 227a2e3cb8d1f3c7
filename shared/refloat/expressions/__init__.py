"""The expression languages that a plan can evaluate. Nothing here knows about plans or runs.

- `cel/` evaluates CEL, the language of native pipelines and of conditions on resources. Read it
  first.
- `text_operators.py` is the table of operators to which Argo's and Katib's expressions compile.
- `golang/` gives those operators the exact behaviour of the Go libraries that Argo uses.
- `jsonpath.py` is the JSONPath syntax that the last two share.
- `budget.py` limits the work of an evaluation in any of them.
"""
