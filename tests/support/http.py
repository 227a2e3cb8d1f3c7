"""Requests to the gateway's HTTP API."""


async def ask(http, method, path, status=200, **options):
    """Sends a request, checks the reply's status, and returns its JSON or its bytes."""
    async with http.request(method, path, **options) as reply:
        assert reply.status == status, await reply.text()
        return (
            await reply.json() if reply.content_type == "application/json" else await reply.read()
        )
