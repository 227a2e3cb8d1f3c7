"""Makes a task a Python step, which travels with the code that it can reach."""

import shlex
from collections.abc import Iterable

from refloat.plan.model import Setup, Step, Task
from refloat_compiler.frontends.common.context import CompileContext


def make_step(
    task: Task,
    call: str,
    packages: list[str],
    context: CompileContext,
    *,
    plans: bool,
    given: Iterable[str] = (),
) -> Step:
    """`given` are the strings among its arguments that are known already."""
    reach = context.code.reach([call], plans=plans, given=given)
    context.bundle_listings[reach.digest] = reach.listing
    task.step = Step(
        call=call,
        code=reach.digest,
        codebase=context.codebase_bundle,
        plans=plans,
        packages=packages,
        strings=reach.strings,
        outside=reach.outside,
        has_all_files=reach.has_all_files,
    )
    if packages:
        install = "python3 -m pip install -r /dev/stdin"
        task.setup = Setup(wrapper=[], script=f"printf '%s\\n' {shlex.join(packages)} | {install}")
    return task.step
