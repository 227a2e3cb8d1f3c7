"""Builds the JSON Schema and the AsyncAPI document of the public messages, for `scripts/generate`.

Code generators name a type after its title, so only whole messages have one. The schemas keep to
what JSON Schema's drafts 7 and 2020-12 share, because AsyncAPI builds on the former.
"""

import json
import re
from typing import Final

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode, models_json_schema

from refloat.common.model import Json
from refloat.protocol import events, pipelines
from refloat.protocol.endings import RunEnded
from refloat.protocol.read_requests import LogRequest, OutputRequest

_ABOUT_PIPELINES: Final = (
    pipelines.DeployRequest,
    pipelines.BackfillRequest,
    pipelines.PipelineRequest,
)
_ANSWERS: Final = (pipelines.StoredPipeline, pipelines.RequestRefused)
_WRITTEN: Final = (*events.COMMANDS, LogRequest, OutputRequest, *_ABOUT_PIPELINES)
"""Users write these, and may leave out whatever has a default."""
_REPLIES: Final = (events.CommandAccepted, events.CommandRefused)
_COMPONENTS: Final = "#/components/schemas/"


class _WithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def _names(*kinds: type) -> list[str]:
    return [kind.__name__ for kind in kinds]


def _either(names: list[str]) -> Json:
    return {"anyOf": [{"$ref": f"#/$defs/{name}"} for name in dict.fromkeys(names)]}


_EVENTS: Final = [*_names(*events.PUBLIC_EVENTS), "StoredMessage", "LargeNodeEvent"]
_CHANNELS: Final = {
    "commands": ("commands.{type}", "receive", [*_names(*events.COMMANDS), "StoredMessage"]),
    "replies": ("replies.{command_id}", "send", [*_names(*_REPLIES), "StoredMessage"]),
    "status": ("status.{run_id}.{type}", "send", [*_EVENTS, "OtherEvent"]),
    "journal": ("journal.{run_id}", "send", ["Commit"]),
    "endings": ("ended.{run_id}", "send", ["RunEnded"]),
    "approvals": ("approvals.{run_id}", "send", ["GateReached", "StoredMessage", "LargeNodeEvent"]),
    "firings": ("firings.{pipeline}", "send", ["Firing"]),
    "pipelines": ("pipelines.{verb}", "receive", _names(*_ABOUT_PIPELINES)),
    "logs": ("read.log", "receive", ["LogRequest"]),
    "outputs": ("read.output", "receive", ["OutputRequest"]),
}


def _definitions() -> dict[str, Json]:
    kinds: list[type[BaseModel]] = [*_WRITTEN, *_REPLIES, *events.PUBLIC_EVENTS, RunEnded]
    kinds += (*_ANSWERS, pipelines.Firing, pipelines.Notification)
    models: list[tuple[type[BaseModel], JsonSchemaMode]] = [
        (kind, "validation" if kind in _WRITTEN else "serialization")
        for kind in dict.fromkeys(kinds)
    ]
    found = models_json_schema(models, schema_generator=_WithoutTitles)[1]["$defs"]
    for name in _names(*events.COMMANDS):
        found[name]["required"] = ["type", "run_id", *found[name].get("required", [])]
    found["RunSubmitted"] |= {"if": {"required": ["pipeline"]}, "else": {"required": ["source"]}}
    found |= _without_models(found)
    # pydantic also defines the types of the fields that it leaves out.
    used = [*_names(*kinds), "StoredMessage", "LargeNodeEvent", "OtherEvent", "Commit"]
    for name in used:
        used += sorted(set(re.findall(r'"#/\$defs/(\w+)"', json.dumps(found[name]))) - set(used))
    return {name: found[name] for name in sorted(used)}


def _without_models(found: dict[str, Json]) -> dict[str, Json]:
    """The forms that messages take on the bus, and that no model has."""
    about = found["NodeStarted"]["properties"]
    of_event = {n: about[n] for n in events.Event.model_fields if n != "type"}
    of_node = of_event | {name: about[name] for name in ("node_id", "attempt")}
    of_nodes = _names(*(k for k in events.PUBLIC_EVENTS if issubclass(k, events.NodeEvent)))
    public = list(dict.fromkeys(_names(*events.COMMANDS, *events.PUBLIC_EVENTS)))
    forms = {
        "StoredMessage": (
            "A message of over 192 KiB. `stored` names the object that has all of it.",
            {"type": {"enum": [*public, "CommandAccepted"]}, "stored": {"type": "string"}}
            | of_node
            | {"command_id": {"type": ["string", "null"]}},
            ["type", "run_id", "stored"],
        ),
        "LargeNodeEvent": (
            "An event about a node, without the fields that hold large values.",
            {"type": {"enum": of_nodes}, "shared": {"type": "object"}} | of_node,
            ["type", "shared", *of_node],
        ),
        "OtherEvent": (
            "An event that is Refloat's own, or of a later release. Only its `seq` is of use.",
            {"type": {"type": "string", "not": {"enum": _names(*events.PUBLIC_EVENTS)}}} | of_event,
            ["type", *of_event],
        ),
        "Commit": (
            "One message of a run's journal.",
            {"events": {"type": "array", "items": _either([*_EVENTS, "OtherEvent"])}},
            ["events"],
        ),
    }
    return {
        name: {"title": name, "description": text, "type": "object"}
        | {"properties": properties, "required": required}
        for name, (text, properties, required) in forms.items()
    }


def json_schema() -> Json:
    carried = (name for _, _, names in _CHANNELS.values() for name in names)
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "Message",
        "description": "A message on one of Refloat's public subjects.",
        **_either([name for name in carried if name != "OtherEvent"]),
        "$defs": _definitions(),
    }


def asyncapi() -> Json:
    """The document that says which of those messages each public subject carries."""
    channels = {
        name: {
            "address": f"refloat.{address}",
            "parameters": {word: {} for word in re.findall(r"\{(\w+)\}", address)},
            "messages": {k: {"name": k, "payload": {"$ref": f"{_COMPONENTS}{k}"}} for k in kinds},
        }
        for name, (address, _, kinds) in _CHANNELS.items()
    }
    schemas = json.loads(json.dumps(_definitions()).replace("#/$defs/", _COMPONENTS))
    return {
        "asyncapi": "3.0.0",
        "info": {"title": "Refloat", "version": str(events.FORMAT_VERSION)},
        "defaultContentType": "application/json",
        "servers": {"bus": {"host": "localhost:4222", "protocol": "nats"}},
        "channels": channels,
        "operations": {
            name: {"action": action, "channel": {"$ref": f"#/channels/{name}"}}
            for name, (_, action, _) in _CHANNELS.items()
        },
        "components": {"schemas": schemas},
    }
