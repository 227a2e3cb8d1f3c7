"""The plan, which every pipeline format compiles to, and the pure functions that work on it.

Read `model.py` first, for graphs, nodes and bodies, and then `terms.py`, for how values flow
between them. The other modules are:

    search.py           the definition of a search, and its trials
    functions.py        the functions that a term can apply
    identity.py         the digest that decides whether a result can be reused
    resource_kinds.py   the table of Kubernetes kinds; add a kind there
    manifests.py        finding pods and containers in a manifest, and merging patches
    requirements.py     evaluating and checking a task's image, requests and limits
    static_inputs.py    the inputs that are known before anything has run
"""
