"""Tasks whose results differ each time that they really run."""

from kfp import dsl

from tests.kfp_pipelines.common import read, shell, write

FRESH = "od -An -N8 -tx8 /dev/urandom"


@dsl.pipeline
def inside() -> str:
    return shell(script=f"{FRESH} # inside").output


@dsl.pipeline
def cached(salt: str = "a"):
    shell(script=FRESH)
    shell(script=f"{FRESH} # {salt}")
    shell(script=f"{FRESH} # off").set_caching_options(False)
    shell(script=f"{FRESH} # keyed {salt}").set_caching_options(True, cache_key="fixed")
    inside().set_caching_options(False)
    read(data=write(text="data").output)
