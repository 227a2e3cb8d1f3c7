"""Chooses the Python that loads a pipeline's file and runs its steps as processes."""

import shutil
import sys
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path


def step_python(variables: Mapping[str, str]) -> str:
    """REFLOAT_PYTHON, or else that of the active environment, or else the one that has Refloat."""
    return variables.get("REFLOAT_PYTHON") or _choose(variables.get("PATH", ""))


@lru_cache(16)
def _choose(path: str) -> str:
    if (on_path := shutil.which("python3", path=path)) is None:
        return sys.executable
    prefix = Path(on_path).parent.parent
    # Conda's own base environment is active in many shells, and nobody has chosen it.
    is_conda = (prefix / "conda-meta").is_dir() and not (prefix / "condabin").is_dir()
    is_active = (prefix / "pyvenv.cfg").is_file() or is_conda
    # pipx and uv give Refloat an environment to itself, which lacks the user's libraries.
    is_tool = any(
        Path(sys.prefix, each).exists() for each in ("pipx_metadata.json", "uv-receipt.toml")
    )
    is_own = prefix == Path(sys.prefix)
    return on_path if (is_active or is_tool) and not is_own else sys.executable
