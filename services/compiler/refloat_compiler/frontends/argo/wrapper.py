"""A shell script around a command, which does the work of Argo's own helper containers.

Before the command it puts input files at their paths. Afterwards it copies the outputs, and
standard output if that is wanted, to the outputs folder. A template that needs none of this runs
its command as it is. Paths and values reach the script only through variables, so none can become
code.

The script is part of the task's command, and so of its identity. After any change to its text,
stored results of these tasks are no longer kept by a resume.
"""

from dataclasses import dataclass, field
from typing import Final

from refloat.plan.terms import Term

_RESULT_BYTES: Final = 256 * 1024
"""Argo keeps this much of the end of standard output as `outputs.result`."""
# As process 1 of its container, the shell must pass on the signal to stop.
_WAIT: Final = """task=$!
trap 'kill $task' TERM INT
wait $task; code=$?
while kill -0 $task 2>/dev/null; do wait $task; code=$?; done"""
# A server that the command left running may hold standard output open for ever, so `tee` gets five
# seconds to finish.
_WAIT_FOR_COPIER: Final = """(sleep 5; kill $copier) > /dev/null 2>&1 &
patience=$!
wait $copier
kill $patience 2>/dev/null"""
# The store holds no symbolic links, so each becomes a file that holds its target. The script walks
# the folders itself, because not every image has `find`.
_SAVE_LINKS: Final = """save_links() {
  for entry in "$1"/* "$1"/.[!.]* "$1"/..?*; do
    if [ -L "$entry" ]; then
      chmod u+w "$1" && printf %s "$(readlink "$entry")" > "$entry.refloat-link" || return
      rm "$entry" || return
    elif [ -d "$entry" ]; then
      save_links "$entry" || return
    fi
  done
}"""


@dataclass
class Wrapper:
    """Builds the script for one task."""

    env: dict[str, Term] = field(default_factory=dict)
    """The variables that the script reads, which the task must be given."""
    _before: list[str] = field(default_factory=list)
    _after: list[str] = field(default_factory=list)
    _result: str | None = None
    _saves_links: bool = False

    def write(self, path: Term, text: Term) -> None:
        target = self._variable(path)
        self._make_parent(target)
        self._before.append(f"printf %s {self._variable(text)} > {target}")

    def copy_in(self, path: Term, artifact: Term) -> None:
        target = self._variable(path)
        self._make_parent(target)
        source = self._variable(artifact)
        # A folder is copied by its content, since the target may be a folder that exists.
        self._before.append(
            f"if [ -d {source} ]; then mkdir -p {target}; cp -R {source}/. {target}; "
            f"elif [ -e {source} ]; then cp {source} {target}; fi"
        )

    def set_mode(self, path: Term, mode: int, *, recursive: bool) -> None:
        target = self._variable(path)
        self._before.append(f"[ ! -e {target} ] || chmod {'-R ' * recursive}{mode:o} {target}")

    def save_parameter(self, key: str, path: Term | None, default: Term | None) -> None:
        target = _output(key)
        otherwise = ":" if default is None else f"printf %s {self._variable(default)} > {target}"
        source = self._variable(path or "")
        self._after.append(
            f"if [ -e {source} ]; then cp -RL {source} {target}; else {otherwise}; fi"
        )

    def save_artifact(self, key: str, path: Term) -> None:
        source, target = self._variable(path), _output(key)
        self._after.append(
            f"[ ! -e {source} ] || {{ cp -RH {source} {target} && save_links {target}; }}"
        )
        self._saves_links = True

    def capture(self, key: str) -> None:
        """Save the command's standard output as the output `key`."""
        self._result = key

    @property
    def prefix(self) -> list[Term]:
        """The words to put before the command, or none if there is nothing for the script to do."""
        if not (self._before or self._after or self._result):
            return []
        lines = ["set -e", *self._before]
        if self._result:
            pipe, whole = _output(".pipe"), _output(".printed")
            lines += [f"mkfifo {pipe}", "set +e", f"tee {whole} < {pipe} &", "copier=$!"]
            lines += [f'"$@" > {pipe} &', _WAIT, _WAIT_FOR_COPIER]
            lines += [
                f"tail -c {_RESULT_BYTES} {whole} > {_output(self._result)}",
                f"rm {pipe} {whole}",
            ]
        else:
            lines += ["set +e", '"$@" &', _WAIT] if self._after else ['exec "$@"']
        lines += [_SAVE_LINKS] if self._saves_links else []
        # Every output is saved, even after a failure. A failure to save sets the exit code only if
        # the command itself succeeded.
        lines += (f'{line} || [ "$code" != 0 ] || code=1' for line in self._after)
        return ["sh", "-c", "\n".join([*lines, 'exit "$code"']), "sh"]

    def _make_parent(self, target: str) -> None:
        self._before.append(f'mkdir -p "$(dirname {target})"')

    def _variable(self, term: Term) -> str:
        """Pass `term` in a new variable, and return the quoted shell word that reads it."""
        name = f"REFLOAT_ARGO_{len(self.env)}"
        self.env[name] = term
        return f'"${name}"'


def _output(key: str) -> str:
    return f'"$REFLOAT_OUTPUTS/{key}"'
