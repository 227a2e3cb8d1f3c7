"""A small codebase on disk, for the tests of which files travel with a pipeline."""

import subprocess

CODEBASE = [
    "fit.py",
    "pkg/a.py",
    "pkg/.env",
    "pkg/deep/b.py",
    "pkg/deep/big.csv",
    "pkg/__pycache__/a.pyc",
    "build/out.bin",
    "build/.env",
    "[id].py",
]


def codebase(folder, *, is_repository=True):
    """Writes the files of CODEBASE and a .gitignore. Each file contains its own name."""
    for name in CODEBASE:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    (folder / ".gitignore").write_text(".env\nbuild/\n*.yaml\nhome\nnats\n")
    if is_repository:
        subprocess.run(["git", "init", "--quiet", folder], check=True)
