"""The gateway: an HTTP API, the dashboard, and the routes that kfp.Client calls.

It is a client of the other services, and decides nothing about runs itself. Read `app.py` first,
which puts together the routes in `api/` and `kfp/` and the files in `dashboard/`. `auth/` says who
may use them, `context.py` has what they share, `idempotency.py` makes a repeated request apply
once, and `service.py` runs the HTTP server.
"""
