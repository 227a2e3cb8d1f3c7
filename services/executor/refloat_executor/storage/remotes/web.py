"""Gets an artifact from a URL, or puts it there."""

import base64
import errno
import shutil
from http.client import HTTPMessage
from pathlib import Path
from typing import IO, Any, Final
from urllib.error import HTTPError
from urllib.parse import quote, unquote, urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

from refloat.common.problems import Invalid
from refloat_executor.storage.remotes.access import Access

_SILENCE: Final = 300
"""For how many seconds a server may send nothing."""


def download(access: Access, to: Path) -> None:
    with _send(access, "GET") as response, to.open("wb") as target:
        shutil.copyfileobj(response, target)
        if response.length:
            raise OSError(errno.EIO, "the server stopped before the end of the file")


def upload(access: Access, source: Path) -> None:
    if source.is_dir():
        raise Invalid("a folder cannot be put at a URL", "Remove `archive.none`.")
    with source.open("rb") as data:
        _send(access, "PUT", data, source.stat().st_size).close()


class _Redirects(HTTPRedirectHandler):
    """Follows a redirect only to an allowed server, and keeps credentials from another one."""

    def __init__(self, access: Access) -> None:
        self._access = access

    def redirect_request(
        self, req: Request, fp: IO[bytes], code: int, msg: str, headers: HTTPMessage, newurl: str
    ) -> Request | None:
        self._access.check_host(newurl)
        following = super().redirect_request(req, fp, code, msg, headers, newurl)
        if following and urlsplit(newurl).netloc != urlsplit(req.full_url).netloc:
            following.remove_header("Authorization")
            following.remove_header("Cookie")
        return following


def _send(access: Access, method: str, data: IO[bytes] | None = None, size: int = 0) -> Any:
    access.check_host(access.uri)
    parts = urlsplit(access.uri)
    plain = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    url = quote(plain, safe="%/:=&?~#+!$,;'@()*[]")
    request = Request(url, data, dict(access.remote.headers), method=method)
    if data:
        request.add_header("Content-Length", str(size))
        if not request.has_header("Content-type"):
            request.add_header("Content-Type", "application/octet-stream")
    pair = ""
    if access.secrets:
        pair = f"{access.secrets.get('user', '')}:{access.secrets.get('password', '')}"
    elif parts.username and not request.has_header("Authorization"):
        # Go sends a login that is written in the URL, while urllib takes it for the host's name.
        pair = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
    if pair:
        request.add_header("Authorization", f"Basic {base64.b64encode(pair.encode()).decode()}")
    try:
        return build_opener(_Redirects(access)).open(request, timeout=_SILENCE)
    except HTTPError as error:
        error.close()
        is_passing = error.code in (408, 429) or error.code >= 500
        code = errno.ENOENT if error.code == 404 else errno.EIO if is_passing else errno.EACCES
        raise OSError(code, f"the server answered {error.code} {error.reason}") from None
