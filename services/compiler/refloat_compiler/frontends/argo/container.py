"""Reads a `container`, a `script` or a `containerSet` template as a `Task`.

The fields that any back end understands go on the task, and the rest into its pod patch. Inputs and
outputs at paths of their own need a shell wrapper around the command: see `wrapper.py`.
"""

import re
from pathlib import PurePosixPath
from typing import Final

from refloat.documents.fields import Place, number
from refloat.plan.model import Output, Secret, Task
from refloat.plan.terms import Apply, FirstOf, MapOf, Read, Term, apply, text_operator
from refloat_compiler.frontends.argo.arguments import INERT_IN_ARTIFACT, Arguments, read_parameter
from refloat_compiler.frontends.argo.container_set import ContainerSet, read_container_set
from refloat_compiler.frontends.argo.fields import read_fields
from refloat_compiler.frontends.argo.locations import (
    BUCKETS,
    archive_of,
    archived,
    in_repository,
    read_location,
)
from refloat_compiler.frontends.argo.pod import read_pod
from refloat_compiler.frontends.argo.scope import NodeInputs, as_variables, joined
from refloat_compiler.frontends.argo.templates import Template
from refloat_compiler.frontends.argo.wrapper import Wrapper
from refloat_compiler.frontends.common.context import CompileContext
from refloat_compiler.frontends.common.fields import child, flag, items, make_place, text
from refloat_compiler.frontends.common.manifests import expand_variables

_TASK_FIELDS: Final = ("name", "image", "command", "args", "env", "resources")
_POD_FIELDS: Final = (
    "workingDir", "volumeMounts", "volumeDevices", "envFrom", "ports", "imagePullPolicy",
    "securityContext", "lifecycle", "livenessProbe", "readinessProbe", "startupProbe", "stdin",
    "stdinOnce", "tty", "resizePolicy", "terminationMessagePath", "terminationMessagePolicy",
)  # fmt: skip


class ContainerReader:
    def __init__(
        self, template: Template, node_inputs: NodeInputs, context: CompileContext
    ) -> None:
        self._template, self._node_inputs, self._context = template, node_inputs, context
        self._task = Task(origins={"": template.place.origin}, isolated=True)
        self._wrapper = Wrapper()
        self._declared: list[str] = []
        self._has_unknown_variables = False
        body = template.fields[template.body]
        self._set = ContainerSet(body, [], [], [])
        if template.body == "containerSet":
            has_files = any("artifacts." in name for name in template.inputs) or template.outputs
            self._set = read_container_set(
                body, node_inputs.graph_scope, context, has_files=bool(has_files)
            )
        known = (*_TASK_FIELDS, *_POD_FIELDS, *(("source",) if template.body == "script" else ()))
        self._fields = read_fields(self._set.main, known, context)
        for peer in self._set.peers:
            read_fields(peer, known, context)
        own: dict[str, Term] = {
            "retries": text_operator("text", Read(address=("attempt", "index"))),
            "pod.name": Read(address=("attempt", "name")),
        }
        for side, declared in (("inputs", template.inputs), ("outputs", template.outputs)):
            for name, place in declared.items():
                path = child(place, "path")
                if path is None and side == "outputs":
                    path = child(place, "valueFrom", "path")
                if path:
                    own[f"{side}.{name}.path"] = node_inputs.body_scope.text_at(path)
        self._scope = node_inputs.body_scope.extended(
            {**as_variables(own), "workflow.duration": node_inputs.duration}
        )

    def read(self, arguments: Arguments, spec: dict[str, Place], *, result: bool) -> Task:
        """`spec` is the workflow's. With `result`, standard output is saved as `outputs.result`."""
        task, fields, template = self._task, self._fields, self._template
        capabilities = self._context.capabilities
        patch: dict[str, object] = {key: fields[key] for key in _POD_FIELDS if key in fields}
        self._has_unknown_variables = capabilities.expands_pod_variables and (
            "envFrom" in fields or "podSpecPatch" in spec | template.fields
        )
        pod_only = self._read_env(spec.get("namespace"))
        self._read_image_and_resources()
        self._read_inputs(arguments)
        self._read_outputs(result=result)
        lacks_command = self._read_command()
        task.env |= self._wrapper.env
        task.pod = read_pod(
            template,
            patch | ({"env": pod_only} if pod_only else {}),
            spec,
            self._node_inputs,
            self._context,
            self._set.peers if capabilities.runs_pods else (),
        )
        task.peers = [text(peer, "name") for peer in self._set.peers]
        task.entrypoints = [*(["main"] if lacks_command else []), *self._set.without_command]
        patches = (owner.get("podSpecPatch") for owner in (spec, template.fields))
        if task.entrypoints and any(re.search(r"\bcommand\b", text(each)) for each in patches):
            fix = "Write it as the container's own `command`."
            self._set.main.problem("this container cannot take its command from a patch", fix)
        return task

    def _read_command(self) -> bool:
        """Returns whether the executor must add the image's own command to the wrappers."""
        task, fields, context = self._task, self._fields, self._context
        command = [self._expanded(word) for word in items(fields.get("command"))]
        task.args = [self._expanded(word) for word in items(fields.get("args"))]
        listed = context.environment.config.argo.images.get(text(fields.get("image")))
        if self._template.body == "script":
            source = fields.get("source") or make_place(self._template.place, "")
            task.script = self._scope.text_at(source)
            can_use_image = listed or context.capabilities.runs_images
            runs_itself = not command and (text(source).startswith("#!") or not can_use_image)
            (command if runs_itself else task.args).append(Read(address=("attempt", "script")))
        if listed and not command:
            command = [*listed[0], *(() if task.args else listed[1])]
        elif not (command or context.capabilities.runs_images):
            fix = (
                "Write it out as `command`, or use --backend kubernetes, where it has its image's."
            )
            self._set.main.problem("the container has no command", fix)
        wrappers = [*self._wrapper.prefix, *self._set.prefix]
        task.command = wrappers + command
        return bool(wrappers and not command and not listed)

    def _read_env(self, namespace: Place | None) -> list[Place]:
        """Put variables and secrets on the task. Returns those that must go in the pod patch."""
        pod_only = list[Place]()
        for place in items(self._fields.get("env")):
            fields, name = place.fields(("name", "value", "valueFrom")), text(place, "name")
            if secret := child(fields.get("valueFrom"), "secretKeyRef"):
                self._task.secrets[name] = read_secret(secret, namespace, self._node_inputs)
            elif "valueFrom" in fields or any(
                f"$({text(other, 'name')})" in text(fields.get("value")) for other in pod_only
            ):
                # The patch's variables come last in the pod, and `$(NAME)` can name only an earlier
                # variable. So one that names a variable of the patch goes there too.
                pod_only.append(place)
            else:
                self._task.env[name] = self._expanded(fields["value"]) if "value" in fields else ""
            self._declared.append(name)
        return pod_only

    def _expanded(self, place: Place) -> Term:
        """The term for an argument or a variable's value, with `$(NAME)` expanded.

        Argo fills in its placeholders before Kubernetes sees the text, so `$(NAME)` is expanded in
        their values too.
        """
        names = list(self._declared)
        # Any name might be defined in the pod. Passing on one that is not does no harm, because
        # Kubernetes leaves an unknown name as it is.
        if self._has_unknown_variables:
            names += re.findall(r"\$\(([\w.-]+)\)", place.text() or "")
        variables = MapOf(entries={name: Read(address=("env", name)) for name in names})
        parts: list[Term] = []
        for part in place.read(lambda written: list(self._scope.parts(written))) or []:
            if isinstance(part, str):
                parts.append(expand_variables(part, names))
            elif isinstance(part, Apply) and part.function == "loosely.go.text":
                parts.append(text_operator("expand", part, variables))
            else:  # A value from the pipeline around the workflow stays as it is.
                parts.append(part)
        return joined(parts)

    def _read_image_and_resources(self) -> None:
        task, scope = self._task, self._node_inputs.body_scope
        if image := self._fields.get("image"):
            task.image, task.origins["image"] = scope.text_at(image), image.origin
        elif self._context.needs_image:
            self._template.place.problem("the container has no image", "Add `image`.")
        for side, amounts in read_fields(
            self._fields.get("resources"), ("requests", "limits"), self._context
        ).items():
            for name, amount in amounts.entries().items():
                getattr(task, side)[name] = scope.text_at(amount)
                task.origins[f"{side}.{name}"] = amount.origin

    def _read_inputs(self, arguments: Arguments) -> None:
        for name, place in self._template.inputs.items():
            if not name.startswith("artifacts."):
                continue
            written = child(place, "path") or make_place(place, "")
            path = self._path(written)
            term = arguments.terms[name]
            if name in arguments.raw:
                self._wrapper.write(path, self._node_inputs.add(name, term))
            else:
                self._node_inputs.terms[name] = term
                self._task.artifacts.append(name)
                mount = self._node_inputs.graph_scope.static_value(
                    self._node_inputs.graph_scope.text_at(written)
                )
                # A mount is one container's own, and a copy into a volume is there for all.
                if isinstance(mount, str) and mount.startswith("/") and not self._set.peers:
                    self._task.mounts[name] = mount
                else:
                    self._wrapper.copy_in(
                        path, FirstOf(options=[Read(address=("inputs", name)), ""])
                    )
            if mode := child(place, "mode"):
                self._wrapper.set_mode(
                    path, mode.read(_mode) or 0, recursive=flag(place, "recurseMode")
                )

    def _read_outputs(self, *, result: bool) -> None:
        template, task = self._template, self._task
        for name, place in template.outputs.items():
            key = template.keys[name]
            if name.startswith("artifacts."):
                self._read_output_artifact(key, place)
                continue
            fields = read_fields(
                place,
                ("name", "value", "default", "description", "valueFrom", "globalName"),
                self._context,
            )
            source = read_fields(fields.pop("valueFrom", None), ("path", "default"), self._context)
            default = read_parameter(fields | source, self._scope, self._context)
            if default is None and "path" not in source:
                place.problem("the output has no value", "Give it valueFrom.path.")
            task.outputs[key] = Output(type="str")
            self._wrapper.save_parameter(
                key, self._path(source["path"]) if "path" in source else None, default
            )
        if result:
            task.outputs[template.keys["result"]] = Output(type="str")
            self._wrapper.capture(template.keys["result"])

    def _read_output_artifact(self, key: str, place: Place) -> None:
        known = ("name", "path", "optional", "archive", "globalName", *BUCKETS, "http")
        fields = read_fields(place, known, self._context, INERT_IN_ARTIFACT)
        path, scope = self._path(fields.get("path") or make_place(place, "")), self._scope
        self._task.outputs[key] = Output(type="path", optional=flag(place, "optional"))
        if isinstance(path, str) and (suffix := PurePosixPath(path).suffix):
            self._task.media[key] = suffix[1:].lower()
        self._wrapper.save_artifact(key, path)
        export = read_location(fields, scope, path)
        location = self._template.fields.get("archiveLocation")
        if location and export is None:
            export = archived(location, text(place, "name"), fields, scope, path)
        elif location and export and (bucket := in_repository(location, scope, "", {})):
            export = apply("relocated", export, bucket)
        if export is not None:
            self._task.exports[key] = export
        elif archive_of(fields, scope):
            message = "`archive` has no effect: artifacts are kept, as they are, in Refloat's store"
            self._context.note(fields["archive"], message)

    def _path(self, place: Place) -> Term:
        """The term for the path of an input or an output.

        A path that may be absolute is added to `own_paths`, because steps must not share it.
        """
        if not place.text():
            place.problem("there is no path", "Give the file's `path` in the container.")
        term = self._scope.text_at(place)
        if not isinstance(term, str) or term.startswith("/"):
            self._task.own_paths.append(term)
        return term


def read_secret(place: Place, namespace: Place | None, node_inputs: NodeInputs) -> Secret:
    """Read a `secretKeyRef`."""
    parts, context = [child(place, "name") or place], node_inputs.graph_scope.surroundings.context
    # Without namespaces, the secrets of each namespace are in a folder of their own.
    if namespace and not context.capabilities.has_namespaces:
        parts = [namespace, make_place(place, "/"), *parts]
    return Secret(
        name=joined([node_inputs.body_scope.text_at(part) for part in parts]),
        key=node_inputs.graph_scope.read_static(child(place, "key") or place, str) or "",
        optional=flag(place, "optional"),
    )


def _mode(written: str) -> int:
    """A file mode. Argo's YAML 1.1 reads a number with a leading zero, such as 0755, as octal."""
    octal = written.removeprefix("0o").lstrip("0")
    is_octal = written.startswith("0") and 0 < len(octal) < 5 and set(octal) <= set("01234567")
    return (
        int(octal, 8) if is_octal else int(number("int", 0, 0o7777, "Write it as 0755.")(written))
    )
