"""The script of a task that makes the request of an `http` template.

The compiler only reads this file's text. It runs wherever tasks do, and not in a service, so a
request reaches just what the workflow's own containers could. It needs nothing but Python.

The text is part of the task's identity, so after any change to it a resume makes requests again.
"""

import base64
import http.client
import json
import os
import signal
import ssl
import sys
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

_MAX_REQUESTS = 10
_PRIVATE_HEADERS = ("authorization", "www-authenticate", "cookie", "cookie2", "host")
_SHOWN_CHARS = 2000


def send(
    method: str, url: str, headers: list[tuple[str, str]], body: bytes, *, verifies: bool
) -> http.client.HTTPResponse:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("the URL must begin with http:// or https://")
    server = parts.netloc.rpartition("@")[2]
    connection = http.client.HTTPConnection(server)
    if parts.scheme == "https":
        context = ssl.create_default_context()
        if not verifies:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = http.client.HTTPSConnection(server, context=context)
    usual = {"User-Agent": "refloat", "Host": server}
    if body or method in ("POST", "PUT", "PATCH"):
        usual["Content-Length"] = str(len(body))
    if parts.username:
        pair = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        usual["Authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
    target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    connection.putrequest(method, quote(target, safe="%/:=&?~+!$,;'@()*[]"), skip_host=True)
    given = {name.lower() for name, _ in headers}
    for name, value in (
        *(each for each in usual.items() if each[0].lower() not in given),
        *headers,
    ):
        connection.putheader(name, value.encode())
    connection.endheaders(body)
    return connection.getresponse()


def follow(request: dict[str, Any]) -> http.client.HTTPResponse:
    """Follow redirects as Go does, which is what Argo is written in."""
    method, url, text = request["method"] or "GET", request["url"], os.environ["REQUEST_BODY"]
    body = base64.b64decode(text) if request["is_encoded"] else text.encode()
    headers = [
        (name, os.environ[f"REQUEST_HEADER_{n}"]) for n, name in enumerate(request["headers"])
    ]
    for _ in range(_MAX_REQUESTS):
        response = send(method, url, headers, body, verifies=request["verifies"])
        location = response.getheader("Location")
        if response.status not in (301, 302, 303, 307, 308) or not location:
            return response
        if response.status < 307:
            method, body = "HEAD" if method == "HEAD" else "GET", b""
        before, url = urlsplit(url).hostname, urljoin(url, location)
        if urlsplit(url).hostname != before:
            headers = [each for each in headers if each[0].lower() not in _PRIVATE_HEADERS]
    raise ValueError(f"stopped after {_MAX_REQUESTS} redirects")


def fail(message: str) -> None:
    Path(os.environ["REFLOAT_FAILURE"]).write_text(message)
    sys.exit(message)


def main() -> None:
    request, outputs = json.loads(os.environ["REQUEST"]), Path(os.environ["REFLOAT_OUTPUTS"])
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    signal.signal(signal.SIGALRM, lambda *_: fail("the request has timed out"))
    signal.alarm(request["timeout"])
    try:
        response = follow(request)
        body = response.read().decode(errors="replace")
    except (OSError, ValueError, http.client.HTTPException) as error:
        return fail(f"the request has failed: {error}")
    signal.alarm(0)
    print(response.status, response.reason, body[:_SHOWN_CHARS], sep="\n")
    headers: dict[str, list[str]] = {}
    for name, value in response.getheaders():
        headers.setdefault("-".join(map(str.capitalize, name.split("-"))), []).append(value)
    values = {"result": body, "statusCode": str(response.status), "headers": json.dumps(headers)}
    for name in request["outputs"]:
        (outputs / name).write_bytes(values[name].encode())
    if request["needs_2xx"] and not 200 <= response.status < 300:
        fail(f"received non-2xx response code: {response.status}")
    return None


if __name__ == "__main__":
    main()
