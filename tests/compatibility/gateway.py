"""Starts the gateway of any release, and reads from it with the standard library alone."""

import re
from urllib.request import urlopen

from tests.support.waiting import TIMEOUT

TOKEN = "a-token-for-the-gateway"


def start_gateway(cli, **env):
    up = cli.start("up", REFLOAT_HTTP_TOKEN=TOKEN, **env).ready()
    return up, re.search(r"http://127\.0\.0\.1:\d+", up.err)[0]


def read(url):
    with urlopen(url, timeout=TIMEOUT) as reply:
        return reply.read().decode()
