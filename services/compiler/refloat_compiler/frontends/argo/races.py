"""Refuses the uses of global outputs for which Argo's result could differ from Refloat's.

In Argo a global output is one variable, which a step sets when it ends and another reads when it
starts. Here it travels only from a step to those that wait for it (see `global_outputs.py`). Both
give the same value as long as nothing else can set it in between.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from refloat.documents.fields import Place


@dataclass
class Use:
    """What one step does with global outputs, each named as `parameters.x` or `artifacts.x`."""

    name: str
    place: Place
    before: set[str]
    """The steps that it waits for, directly or not."""
    reads: set[str]
    writes: set[str]
    """What it may set, at any depth."""
    own: set[str]
    """Those of `writes` that are outputs of its own template."""
    is_loop: bool
    is_prompt: bool
    """Whether it reads all that it needs as soon as the steps `before` it have ended."""


def check_reads(uses: list[Use]) -> None:
    """Report each step that may or may not see, in Argo, what another has set."""
    writers = [each for each in uses if each.writes]
    for reader in (each for each in uses if each.reads):
        for writer in (each for each in writers if _may_overtake(each, reader)):
            if names := reader.reads & writer.writes:
                who = "another of its items" if writer is reader else writer.name
                reader.place.problem(
                    f"{reader.name} reads {_shown(names)}, which {who} may set meanwhile",
                    "Make one of the two wait for the other, or pass the value as an argument.",
                )
                break


def _may_overtake(writer: Use, reader: Use) -> bool:
    """Whether `writer` may end before `reader` reads, although that does not wait for it."""
    if writer is reader and not reader.is_loop:
        return False
    if writer.name in reader.before or reader.name in writer.before:
        return False
    return not (reader.is_prompt and reader.before <= writer.before)


def check_dag_order(uses: list[Use]) -> None:
    """Report a task whose value Argo would replace by an older one. `uses` are as written.

    When a dag has succeeded, Argo sets its tasks' own global outputs again in the file's order.
    """
    last = {name: each.name for each in uses if not each.is_loop for name in each.own}
    for use in uses:
        if names := {name for name in use.writes if last.get(name) in use.before}:
            use.place.problem(
                f"when the dag ends, Argo sets {_shown(names)} back to {last[min(names)]}'s value",
                f"Write {use.name} after that task, with the `globalName` on an output of its own "
                "template and with no loop. Or use two names.",
            )


def _shown(names: Iterable[str]) -> str:
    return f"workflow.outputs.{min(names)}"
