"""The libraries that are imported before a sampler runs."""

from refloat_tuner import libraries
from refloat_tuner.samplers import SAMPLERS


def test_every_sampler_has_its_libraries_listed():
    assert libraries._MODULES.keys() == SAMPLERS.keys()
