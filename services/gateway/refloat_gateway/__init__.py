"""The gateway: an HTTP API, the dashboard, and the routes that kfp.Client calls."""
