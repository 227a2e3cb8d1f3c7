"""Reads `memoize` as a cache whose key the user chooses."""

from typing import Final

from refloat.common.durations import parse_duration
from refloat.documents.fields import Place
from refloat.plan.model import Cache, Memo, NodeSpec, Task
from refloat_compiler.frontends.argo.scope import Scope, joined, required
from refloat_compiler.frontends.common.fields import child, text

_KEY_INPUT: Final = "$memoize"


def memoize(node: NodeSpec, place: Place, scope: Scope) -> None:
    """Change `node` in place. All templates that name one cache share its entries, as in Argo."""
    if not isinstance(node.body, Task):
        fix = "Put it on the containers and scripts that do the work."
        place.problem("only a template that runs a container or a request can be memoized", fix)
        return
    fields = place.fields(("key", "maxAge", "cache"))
    if cache := fields.get("cache"):
        cache.fields(("configMap",))
    if config_map := child(cache, "configMap"):
        config_map.fields(("name", "key", "optional"))
    if (name := child(config_map, "name")) is None or "key" not in fields:
        place.problem("it needs a key and a cache", "Give it `key` and cache.configMap.name.")
        return
    key = joined([scope.text_at(name), "/", scope.text_at(fields["key"])])
    node.inputs[_KEY_INPUT] = required(key, "the key of `memoize`")
    age = fields["maxAge"] if text(place, "maxAge") else None
    memo = Memo(key_input=_KEY_INPUT, max_age=scope.read_static(age, parse_duration))
    node.cache = Cache(scope="argo", by_identity=False, memo=memo)
