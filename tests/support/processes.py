"""Pipelines and packages for the tests of the process back end."""

import zipfile


def pod(*command, **fields):
    """Returns a task that was written for a container. A single argument is run as a shell script."""
    command = ["sh", "-ec", *command] if len(command) == 1 else list(command)
    container = {"name": "main", "image": "busybox", "command": command}
    spec = {"restartPolicy": "Never", "containers": [container]}
    return {"resource": {"apiVersion": "v1", "kind": "Pod", "spec": spec}, **fields}


def build_wheel(folder, name, word):
    """Writes a wheel with one module, `name`, whose constant WORD is `word`."""
    with zipfile.ZipFile(folder / f"{name}-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", f"WORD = {word!r}")
        info = f"{name}-1.dist-info"
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")
