"""Builds the text of Argo Workflows."""

import textwrap

import yaml

ECHO = {
    "name": "echo",
    "inputs": {"parameters": [{"name": "text"}]},
    "container": {
        "image": "python:3.11",
        "command": ["sh", "-c", 'printf %s "$0" | tee said', "{{inputs.parameters.text}}"],
    },
    "outputs": {"parameters": [{"name": "said", "valueFrom": {"path": "said"}}]},
}
"""A template that prints its input `text`, and also gives it as its output `said`."""


def workflow(spec, *templates):
    """Returns the text of a Workflow whose entrypoint is `main`.

    `spec` is YAML that ends with its list of templates, and `templates` are appended to that list.
    """
    spec = (
        textwrap.dedent(spec).strip("\n")
        + "\n"
        + (yaml.safe_dump(list(templates)) if templates else "")
    )
    head = "apiVersion: argoproj.io/v1alpha1\nkind: Workflow\nmetadata: {generateName: test-}\n"
    return f"{head}spec:\n  entrypoint: main\n{textwrap.indent(spec, '  ')}"
