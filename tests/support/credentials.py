"""Certificates, and the JWTs of a NATS server in operator mode."""

import base64
import json
import os
import subprocess

import nkeys


def certificate(folder, name):
    """Makes a self-signed certificate for 127.0.0.1. Returns its path and the path of its key."""
    cert, key = folder / f"{name}.pem", folder / f"{name}.key"
    argv = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:P-256",
        "-nodes",
        "-days",
        "1",
        "-subj",
        f"/CN={name}",
    ]
    subprocess.run(
        [*argv, "-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key],
        check=True,
        capture_output=True,
    )
    return cert, key


def operator_mode(folder, storage=-1):
    """Returns the configuration of a server in operator mode, and the path of a user's creds file.

    `storage` is the account's limit on disk in bytes, and -1 means none.
    """
    prefixes = (
        nkeys.PREFIX_BYTE_OPERATOR,
        nkeys.PREFIX_BYTE_ACCOUNT,
        nkeys.PREFIX_BYTE_ACCOUNT,
        nkeys.PREFIX_BYTE_USER,
    )
    seeds = [nkeys.encode_seed(os.urandom(32), prefix) for prefix in prefixes]
    operator, system, account, user = (nkeys.from_seed(bytearray(seed)) for seed in seeds)
    unlimited = dict.fromkeys(("subs", "data", "payload"), -1)
    limits = (
        unlimited
        | dict.fromkeys(("conn", "streams", "consumer", "mem_storage"), -1)
        | {"disk_storage": storage}
    )
    accounts = {
        system.public_key.decode(): _jwt(operator, system, "account"),
        account.public_key.decode(): _jwt(operator, account, "account", limits=limits),
    }
    config = {
        "operator": _jwt(operator, operator, "operator"),
        "system_account": system.public_key.decode(),
        "resolver": "MEMORY",
        "resolver_preload": accounts,
    }
    blocks = {
        "NATS USER JWT": _jwt(account, user, "user", **unlimited),
        "USER NKEY SEED": seeds[3].decode(),
    }
    (folder / "user.creds").write_text(
        "".join(f"-----BEGIN {k}-----\n{v}\n------END {k}------\n" for k, v in blocks.items())
    )
    return json.dumps(config), folder / "user.creds"


def _jwt(issuer, subject, kind, **claims):
    def encoded(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    body = {
        "iss": issuer.public_key.decode(),
        "sub": subject.public_key.decode(),
        "nats": {"type": kind, "version": 2, **claims},
    }
    signed = b".".join(
        encoded(json.dumps(part).encode()) for part in ({"typ": "JWT", "alg": "ed25519-nkey"}, body)
    )
    return (signed + b"." + encoded(issuer.sign(signed))).decode()
