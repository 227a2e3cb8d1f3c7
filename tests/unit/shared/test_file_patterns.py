"""Which files the patterns under `files` select."""

import pytest

from refloat import Refused
from refloat.client.loading import load
from tests.support.codebases import codebase
from tests.support.pipelines import write


@pytest.mark.parametrize("is_repository", [True, False])
@pytest.mark.parametrize(
    ("patterns", "taken"),
    [
        (["pkg"], "pkg/a.py pkg/deep/b.py pkg/deep/big.csv"),
        (["pkg/", "pkg/.env", "!deep"], "pkg/.env pkg/a.py"),
        (["*.py"], "[id].py fit.py"),
        (["[id].py"], "[id].py"),
        (["**/*.py", "!pkg/a.py"], "[id].py fit.py pkg/deep/b.py"),
        ([".", "!*.py", "!.gitignore", "pkg/a.py"], "pkg/a.py pkg/deep/big.csv"),
        (["pkg/a.py", "b*", "build/.env"], "build/.env pkg/a.py"),
        (["./build"], "build/out.bin"),
        (["pkg/*"], "pkg/a.py pkg/deep/b.py pkg/deep/big.csv"),
    ],
)
def test_patterns_and_what_git_ignores(tmp_path, is_repository, patterns, taken):
    codebase(tmp_path, is_repository=is_repository)
    loaded = load(write(tmp_path, f"files: {patterns}\ntasks: {{t: {{command: [a]}}}}"))
    assert " ".join(sorted(loaded.files)) == taken


def test_a_link_to_a_folder_around_it_is_refused(tmp_path):
    codebase(tmp_path)
    (tmp_path / "pkg/again").symlink_to(".")
    with pytest.raises(Refused, match="Exclude it with '!pkg/again'"):
        load(write(tmp_path, "files: [pkg]\ntasks: {t: {command: [a]}}"))
