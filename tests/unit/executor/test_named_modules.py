"""Which of the folders that a command happens to name count as its modules."""

import os

from refloat_executor.backends.process.dependencies import pythons
from refloat_executor.backends.process.dependencies.words import words_of


def test_a_folder_that_may_not_be_read_is_no_module(tmp_path):
    (tmp_path / "private").mkdir(0)
    entries, user = pythons.entries_by_stem(tmp_path), os.geteuid()
    os.seteuid(user or 65534)  # Root may read anything.
    try:
        assert list(pythons.modules_named(words_of("a private matter"), [entries])) == []
    finally:
        os.seteuid(user)
