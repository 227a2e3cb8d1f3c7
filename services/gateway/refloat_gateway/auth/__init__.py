"""Who may make which request. Read `guard.py` first, and then `roles.py`.

The guard finds out who is calling, with `callers.py`. `roles.py` then checks that they have the
role which the route names. `provider.py` speaks OpenID Connect, and `people.py` keeps what it says.
"""
