import pytest

from tests.support.steps import Codebase


@pytest.fixture
def codebase(tmp_path):
    return Codebase(tmp_path)
