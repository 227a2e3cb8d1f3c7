"""Reads an `http` template as a `Task`, which runs the script `http_request.py`."""

from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Final

from refloat.common import limits
from refloat.documents.fields import Place, number
from refloat.plan.model import Output, Task
from refloat.plan.terms import Constant, Read, Term, addresses, apply, text_operator
from refloat_compiler.frontends.argo.container import read_secret
from refloat_compiler.frontends.argo.expressions import parse_expr
from refloat_compiler.frontends.argo.fields import is_on, read_fields
from refloat_compiler.frontends.argo.pod import read_pod
from refloat_compiler.frontends.argo.scope import NodeInputs, Scope, as_variables
from refloat_compiler.frontends.argo.templates import Template
from refloat_compiler.frontends.common.context import CompileContext
from refloat_compiler.frontends.common.fields import child, items, make_place, text

_FIELDS: Final = (
    "method", "url", "headers", "body", "bodyFrom", "timeoutSeconds", "successCondition",
    "insecureSkipVerify",
)  # fmt: skip
_TIMEOUT: Final = number("int", 1, limits.DURATION_SECONDS, "It is a number of seconds.")
_OUTPUTS: Final = {
    "result": Output(type="str", verbatim=True),
    "statusCode": Output(type="int"),
    "headers": Output(type="map"),
}
_FOR_AGENT: Final = ("serviceAccountName", "imagePullSecrets", "podMetadata", "namespace")
"""What the pod takes from the workflow's spec. Argo's own pod for requests takes little more."""


def read_http(
    template: Template,
    node_inputs: NodeInputs,
    spec: dict[str, Place],
    context: CompileContext,
    *,
    result: bool,
) -> Task:
    place = template.fields["http"]
    scope = node_inputs.body_scope.extended({"workflow.duration": node_inputs.duration})
    fields = read_fields(place, _FIELDS, context)
    if "url" not in fields:
        place.problem("the request has no URL", "Add `url`.")
    if encoded := fields.get("bodyFrom"):
        fields["body"] = encoded.fields(("bytes",)).get("bytes") or make_place(encoded, "")
    request = {
        key: scope.text_at(fields[key]) if key in fields else ""
        for key in ("method", "url", "body")
    }
    task = Task(
        image=context.environment.config.argo.http_image,
        command=["python3", "-I", Read(address=("attempt", "script"))],
        script=_script(),
        origins=dict.fromkeys(("", "image"), place.origin),
        env={"REQUEST_BODY": request["body"]},
    )
    names = _read_headers(items(fields.get("headers")), task, node_inputs, spec.get("namespace"))
    if text(place, "successCondition"):
        task.success = _condition(fields["successCondition"], request, node_inputs)
    read = {address[1] for address in addresses(task.success or "") if address[0] == "results"}
    task.outputs = {k: v for k, v in _OUTPUTS.items() if k in read or (result and k == "result")}
    fixed = {
        "is_encoded": encoded is not None,
        "verifies": not is_on(fields.get("insecureSkipVerify")),
        "timeout": node_inputs.graph_scope.read_static(fields.get("timeoutSeconds"), _TIMEOUT) or 0,
        "outputs": list(task.outputs),
        "needs_2xx": task.success is None,
    }
    settings = {
        "method": request["method"],
        "url": request["url"],
        "headers": apply("list", *names),
    }
    settings |= {key: Constant(value=value) for key, value in fixed.items()}
    flat = [each for entry in settings.items() for each in entry]
    task.env["REQUEST"] = text_operator("toJson", apply("map", *flat))
    for_agent = {key: each for key, each in spec.items() if key in _FOR_AGENT}
    task.pod = read_pod(template, {}, for_agent, node_inputs, context)
    return task


@cache
def _script() -> str:
    return Path(__file__).with_name("http_request.py").read_text()


def _read_headers(
    headers: list[Place], task: Task, node_inputs: NodeInputs, namespace: Place | None
) -> list[Term]:
    """Give the task a variable for each header's value, and return the headers' names."""
    names, scope = [], node_inputs.body_scope
    for index, header in enumerate(headers):
        fields, variable = header.fields(("name", "value", "valueFrom")), f"REQUEST_HEADER_{index}"
        names.append(scope.text_at(fields.get("name", header)))
        if "valueFrom" in fields:
            fields["valueFrom"].fields(("secretKeyRef",))
        if secret := child(header, "valueFrom", "secretKeyRef"):
            task.secrets[variable] = read_secret(secret, namespace, node_inputs)
            task.secrets[variable].optional = False  # Argo needs it, whatever it says.
        else:
            task.env[variable] = scope.text_at(fields["value"]) if "value" in fields else ""
    return names


def _condition(place: Place, request: dict[str, Term], node_inputs: NodeInputs) -> Term | None:
    terms = {f"request.{key}": term for key, term in request.items()}
    for key in _OUTPUTS:
        terms[f"response.{'body' if key == 'result' else key}"] = Read(address=("results", key))
    scope = Scope().extended(as_variables(terms))

    def resolve(path: Sequence[str]) -> Term:
        term = scope.resolve(path[:2])
        for key in path[2:]:
            term = text_operator("member", term, key)
        return term

    return node_inputs.graph_scope.read_static(place, partial(parse_expr, resolve=resolve))
