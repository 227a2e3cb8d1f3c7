"""Opens the bucket of a remote artifact, with the credentials that are meant for it.

The pipeline's own secrets come first. The executor's credentials serve only for the executor's own
server, so that no pipeline can choose where they are sent.
"""

import json
import os
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from refloat.common import buckets
from refloat.common.problems import Invalid, quote
from refloat.plan.remotes import KEYED
from refloat.protocol.projects import SHARED
from refloat_executor.storage.external_artifacts import data_among, open_bucket
from refloat_executor.storage.remotes.access import Access
from refloat_executor.storage.store import versions
from refloat_executor.storage.transfer_turns import turn_for


def list_objects(access: Access) -> tuple[Any, str, dict[str, str]]:
    """The file system, the path in it, and the version of each object at that path."""
    files, root = _open(access)
    try:
        objects = versions(files, root)
    except Exception as error:
        if type(error).__name__ != "NoCredentialsError":
            raise
        files = _s3(access, anonymous=True)  # A public bucket needs none.
        objects = versions(files, root)
    if not (objects := data_among(objects, _uri(access), access.bounds.own)):
        raise FileNotFoundError(2, "there is no such object", root)
    # An object hides a folder of the same name.
    return files, root, {"": objects[""]} if "" in objects else objects


def upload(access: Access, source: Path) -> None:
    """Write a file as one object, or each file of a folder as one. Links are left out."""
    files, root = _open(access)
    if access.remote.creates_bucket and not files.exists(bucket := root.partition("/")[0]):
        files.mkdir(bucket)
    paths = sorted(source.rglob("*")) if source.is_dir() else [source]
    for path in (each for each in paths if each.is_file() and not each.is_symlink()):
        below = "" if path == source else f"/{path.relative_to(source).as_posix()}"
        if access.remote.kind != "store":
            access.bounds.check_writable(_uri(access) + below)
        with turn_for(path.stat().st_size):
            files.put_file(str(path), root + below)


def _uri(access: Access) -> str:
    """The remote's kind chooses the cloud, whatever scheme its URI has."""
    return f"s3://{access.uri.partition('://')[2]}" if access.remote.kind == "s3" else access.uri


def _open(access: Access) -> tuple[Any, str]:
    import fsspec

    scheme, _, place = access.uri.partition("://")
    parts = [part for part in place.split("/") if part not in ("", ".")]
    if not place.partition("/")[2]:
        raise FileNotFoundError(2, "its key is empty", place)
    if ".." in parts or len(parts) < 2 or place.startswith("/"):
        raise Invalid(f"{quote(place)} is not a bucket and a key", "Give it both, without `..`.")
    path = "/".join(parts)
    if access.uri.startswith(f"{KEYED}/"):
        store = access.bounds.own
        options = {"auto_mkdir": True} if store.local_path("") else {}
        files, root = fsspec.url_to_fs(store.url, use_listings_cache=False, **options)
        return files, f"{root.rstrip('/')}/{SHARED}/{path}"
    buckets.check_installed(access.uri)
    if access.remote.kind == "s3":
        return _s3(access), path
    if not access.secrets:
        access.bounds.check_bucket(access.uri)
        account = _azure_account(access) if access.remote.kind == "azure" else ""
        return open_bucket(f"{scheme}://{parts[0]}{account and '@'}{account}/{'/'.join(parts[1:])}")
    return (_gcs if access.remote.kind == "gcs" else _azure)(access), path


def _s3(access: Access, *, anonymous: bool = False) -> Any:
    import fsspec

    remote, secrets = access.remote, access.secrets
    own = (
        fsspec.config.conf.get("s3", {}).get("endpoint_url")
        or os.environ.get("AWS_ENDPOINT_URL_S3")
        or os.environ.get("AWS_ENDPOINT_URL", "")
    )
    options: dict[str, Any] = {"client_kwargs": {"region_name": remote.region}}
    options = options if remote.region else {}
    if remote.endpoint and _server(remote.endpoint) != _server(own):
        access.check_host(remote.endpoint)
        anonymous = True
        # For Amazon's own servers, the library finds the bucket's region if it is given no URL.
        options["endpoint_url"] = remote.endpoint if _server(remote.endpoint) else None
        options["config_kwargs"] = {"ignore_configured_endpoint_urls": True}
    if secrets:
        # The library would make up for a missing half with the executor's own credentials.
        if not (secrets.get("user") and secrets.get("password")):
            raise Invalid("its access key or its secret key is missing or empty", "Give it both.")
        options |= {"key": secrets.get("user"), "secret": secrets.get("password")}
        options |= {"token": secrets.get("token"), "anon": False}
    elif anonymous:
        options |= {"anon": True, "key": None, "secret": None, "token": None}
    else:
        access.bounds.check_bucket(_uri(access))
    return fsspec.filesystem("s3", use_listings_cache=False, **options)


def _server(url: str) -> str:
    """What identifies an S3 server. It is empty for Amazon's."""
    server = urlsplit(url).netloc
    return "" if server.startswith("s3.") and server.endswith(".amazonaws.com") else server


def _gcs(access: Access) -> Any:
    import fsspec

    try:
        account = json.loads(access.secrets["password"])
        access.check_host(account["token_uri"])
    except (json.JSONDecodeError, KeyError, TypeError):
        fix = "Store the JSON file of a service account's key in it."
        raise Invalid("its secret is not a service account's key", fix) from None
    return fsspec.filesystem("gs", token=account, use_listings_cache=False)


def _azure(access: Access) -> Any:
    import fsspec

    endpoint, key = access.remote.endpoint, access.secrets["password"]
    access.check_host(endpoint)
    if ";" in endpoint + key:
        raise Invalid("its endpoint or its key has a `;`", "Give only the URL, and only the key.")
    proof = f"SharedAccessSignature={key}" if "sig=" in key else f"AccountKey={key}"
    connection = f"AccountName={_azure_account(access)};{proof};BlobEndpoint={endpoint}"
    return fsspec.filesystem("az", connection_string=connection, use_listings_cache=False)


def _azure_account(access: Access) -> str:
    """Azure has the account in the host's name, and an emulator has it in the path."""
    parts = urlsplit(access.remote.endpoint)
    return parts.path.strip("/") or (parts.hostname or "").partition(".")[0]
