"""The number of slots is not bound by the shell's limit on open files."""

import subprocess

import pytest

PIPELINE = """
tasks:
  t:
    for_each: ${{ range(70) }}
    retry: {system_limit: 0}
    script: |
      test "$(ulimit -n)" = 200
      touch "$SCRATCH/started-$$"
      until [ "$(ls "$SCRATCH" | grep -c ^started-)" = 70 ]; do sleep 1; done
    timeout: 60
"""


@pytest.mark.slow
def test_seventy_tasks_run_at_once_under_a_low_limit_which_they_keep(cli, tmp_path):
    (path := tmp_path / "many.yaml").write_text(PIPELINE)
    argv = ["sh", "-c", 'ulimit -Sn 200; exec "$0" run "$1" --slots 70', cli.program, path]
    ended = subprocess.run(argv, capture_output=True, text=True, check=False)
    assert ended.returncode == 0, ended.stdout[-2000:]
