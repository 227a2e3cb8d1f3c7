"""Imports the samplers' libraries, in one thread at a time.

Two threads that import different parts of SciPy at once can each get a half-initialised module,
which would fail a search. So a thread calls `import_for` before it runs a sampler.
"""

import threading
from contextlib import suppress
from importlib import import_module
from typing import Final

_OPTUNA: Final = ("numpy.random", "optuna", "refloat_tuner.history")
_TPE: Final = (*_OPTUNA, "refloat_tuner.parzen")
_MODULES: Final = {
    "random": _OPTUNA,
    "tpe": _TPE,
    "multivariate-tpe": _TPE,
    "sobol": (*_OPTUNA, "scipy.stats"),
    "cmaes": ("numpy.random", "cmaes"),
    "bayesian": (*_OPTUNA, "scipy.stats", "sklearn.gaussian_process"),
}
"""What each sampler in samplers.py imports, itself or through a library."""
_importing: Final = threading.Lock()


def import_for(algorithm: str) -> None:
    for name in _MODULES.get(algorithm, ()):
        # If one cannot be imported, the sampler meets the same error and the search reports it.
        with _importing, suppress(Exception):
            import_module(name)
