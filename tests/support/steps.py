"""Writes codebases of Python steps for tests."""

import textwrap
import zipfile

HEADER = "import os\nfrom pathlib import Path\nimport refloat\n"


class Codebase:
    """A folder of its own, because all that is in a codebase's folder travels with its runs."""

    def __init__(self, folder):
        self.folder = folder / "codebase"
        self.file = self.folder / "train.py"

    def write(self, main=None, **others):
        """Writes `train.py` below a few imports, and other modules. Returns the path of the first."""
        files = {f"{name.replace('__', '/')}.py": text for name, text in others.items()}
        for name, text in files.items():
            self.put(name, textwrap.dedent(text))
        if main is not None:
            self.put("train.py", HEADER + textwrap.dedent(main))
        return self.file

    def put(self, name, text):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def put_wheel(self, folder):
        """Writes the package `tiny` into a folder that pip can install from, and returns that."""
        about = {
            "METADATA": "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "RECORD": "",
        }
        with zipfile.ZipFile(
            path := self.put(f"{folder}/tiny-1-py3-none-any.whl", ""), "w"
        ) as wheel:
            wheel.writestr("tiny.py", "SIZE = 7")
            for name, text in about.items():
                wheel.writestr(f"tiny-1.dist-info/{name}", text)
        return path.parent

    def edit(self, name, old, new):
        text = (self.folder / name).read_text()
        assert old in text
        self.put(name, text.replace(old, new))

    def line_of(self, text):
        return next(
            n for n, line in enumerate(self.file.read_text().splitlines(), 1) if text in line
        )


def ran(run):
    """The ids of the tasks that really ran in a run's last epoch."""
    return {n.id for n in run.nodes if n.attempts and not (n.kept or n.cached_from)}
