"""Reads the kfp-kubernetes settings for where a pod may run: selectors, tolerations, affinity."""

from collections.abc import Callable
from typing import Final

from refloat.common.model import Json
from refloat.documents.fields import Place
from refloat.plan.terms import NOTHING, Constant, FirstOf, IfPresent, Read, Term
from refloat_compiler.frontends.common.fields import entries, flag, integer, items, text
from refloat_compiler.frontends.kfp.pod_values import listed, mapping, non_empty

_REQUIRED: Final = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED: Final = "preferredDuringSchedulingIgnoredDuringExecution"
_POD_TERM: Final = (
    "matchPodExpressions", "matchPodLabels", "topologyKey", "namespaces",
    "matchNamespaceExpressions", "matchNamespaceLabels", "weight", "anti",
)  # fmt: skip

Dynamic = Callable[[Place], Read]
"""For a setting that comes from a parameter: adds an input to the node, and returns its `Read`."""


def read_node_selector(place: Place | None, dynamic: Dynamic) -> Term:
    fields = place.fields(("labels", "nodeSelectorJson")) if place else {}
    given = [non_empty(dynamic(fields["nodeSelectorJson"]))] if "nodeSelectorJson" in fields else []
    return FirstOf(options=[*given, non_empty(Constant(value=_texts(place, "labels")))])


def read_tolerations(place: Place | None, dynamic: Dynamic) -> Term:
    terms: list[Term] = []
    for item in items(place):
        fields = item.fields(
            ("key", "operator", "value", "effect", "tolerationSeconds", "tolerationJson")
        )
        if "tolerationJson" in fields:
            terms.append(non_empty(dynamic(fields["tolerationJson"])))
        else:
            values = {
                n: integer(p) if n == "tolerationSeconds" else text(p) for n, p in fields.items()
            }
            terms.append(Constant(value=values))
    return listed(terms)


def read_affinity(nodes: Place | None, pods: Place | None, dynamic: Dynamic) -> Term:
    required: list[Term] = []
    preferred: list[Term] = []
    for item in items(nodes):
        fields = item.fields(("matchExpressions", "matchFields", "weight", "nodeAffinityJson"))
        term = {
            key: _requirements(item, key)
            for key in ("matchExpressions", "matchFields")
            if key in fields
        }
        if "nodeAffinityJson" in fields:
            address = dynamic(fields["nodeAffinityJson"]).address
            required.append(non_empty(Read(address=(*address, _REQUIRED, "nodeSelectorTerms"))))
            preferred.append(non_empty(Read(address=(*address, _PREFERRED))))
        elif "weight" in fields:
            preferred.append(
                Constant(value={"weight": integer(fields["weight"]), "preference": term})
            )
        else:
            required.append(Constant(value=term))
    needs = IfPresent(
        test=listed(required), then=mapping(nodeSelectorTerms=listed(required)), otherwise=NOTHING
    )
    among_pods = {name: Constant(value=value) for name, value in _pod_affinities(pods).items()}
    return mapping(
        nodeAffinity=mapping(**{_REQUIRED: needs, _PREFERRED: listed(preferred)}), **among_pods
    )


def _pod_affinities(place: Place | None) -> dict[str, Json]:
    found: dict[str, Json] = {}
    for item in items(place):
        fields = item.fields(_POD_TERM)
        term: Json = {
            "topologyKey": text(item, "topologyKey"),
            "labelSelector": _selector(item, "Pod"),
        }
        if "namespaces" in fields:
            term["namespaces"] = [text(name) for name in items(item, "namespaces")]
        if selector := _selector(item, "Namespace"):
            term["namespaceSelector"] = selector
        side = found.setdefault("podAntiAffinity" if flag(item, "anti") else "podAffinity", {})
        if "weight" in fields:
            side.setdefault(_PREFERRED, []).append(
                {"weight": integer(fields["weight"]), "podAffinityTerm": term}
            )
        else:
            side.setdefault(_REQUIRED, []).append(term)
    return found


def _selector(place: Place, of: str) -> Json:
    parts = {
        "matchLabels": _texts(place, f"match{of}Labels"),
        "matchExpressions": _requirements(place, f"match{of}Expressions"),
    }
    return {key: part for key, part in parts.items() if part}


def _requirements(place: Place, key: str) -> list[Json]:
    return [
        {
            "key": text(each, "key"),
            "operator": text(each, "operator"),
            "values": [*map(text, items(each, "values"))],
        }
        for each in items(place, key)
        if each.fields(("key", "operator", "values"))
    ]


def _texts(place: Place | None, key: str) -> dict[str, str]:
    return {name: text(value) for name, value in entries(place, key).items()}
