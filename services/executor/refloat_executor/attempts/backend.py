"""The interface between the executor and a back end, and how to write a new back end.

A back end is two classes. The executor has one `Backend`, and asks it for one `Execution` each time
that an attempt is delivered. The back end only launches the work and watches it. Claims, the cache,
the outcome's report and the storing of logs are done for it by runner.py, which calls an execution
in this order:

1. `run`, or `adopt` if another executor had the attempt before. Neither is called if the cache has
   a result, if the inputs cannot be had, or if the attempt was stopped before it began.
2. `measure(final=True)`, if the attempt is part of a trial.
3. `remove`, and the report of the outcome. `remove` comes before the report unless
   `attempt.finished_at` is set, because the scheduler may start a replacement as soon as it has the
   report.
4. `Backend.remove_folder`, and then `close`.

An attempt that is parked (see `Blocked`) skips steps 2 and 3. One that is left to another executor
gets only `close`, and `remove` before it unless the back end `outlives_executor`.

CONTRIBUTING.md lists the steps for adding a back end. backends/process is the shorter example.
"""

from pathlib import Path
from typing import Protocol

from refloat.bus.discovery import Finding
from refloat.common.model import Json
from refloat.protocol.events import Dependency, Leftover
from refloat.protocol.internal import Compilation
from refloat_executor.attempts.context import AttemptContext, ExecutorContext


class Execution(Protocol):
    """One delivery of one attempt on one back end.

    The executor stops an attempt by cancelling `run` or `adopt`, which may happen at any `await`,
    and then calling `remove`. So an execution must remember what it has launched before it awaits
    anything else. Once `attempt.finished_at` is set, a stop no longer cancels it.
    """

    async def run(self) -> dict[str, Json]:
        """Launch the attempt, wait for its end, and return its outputs by name.

        The `AttemptContext` has a method or a field for each step:

        1. Check the late inputs (`validate`), and build the command and the variables (`render`).
        2. Add each secret to `mask` before anything is logged, and each thing outside the plan that
           can change the result to `dependencies`.
        3. Put the files in place (`write_files`, `fetch`), and launch the work. If the work can
           outlive the executor, set `launched` before the request that creates it.
        4. Call `report_waiting` while something holds the work up, `report_unblocked` when that is
           over, and `report_started` when it runs. Write what it prints, masked, to a
           `CappedLog` at `log`, or to `resumable_log` if another executor could adopt the work.
        5. Set `finished_at` when it has ended. After a success return `collect`, and after a
           failure call `store_partial_outputs`.

        Raise `Failed` with the facts of a failure. Raise `Blocked` if the work cannot be created at
        present: the same attempt is then delivered again later. The runner reports an OSError as a
        `StorageError`, and any other exception as an `ExecutorError`.
        """

    async def adopt(self) -> dict[str, Json]:
        """Follow an attempt that another executor claimed, and return or raise as `run` does.

        It must launch nothing, because an attempt starts at most once. Find the work by
        `attempt.names`, which are the same in every executor. If it is not there or cannot be
        followed, raise `Failed` with the reason `ExecutorLost`.
        """

    async def remove(self) -> None:
        """Stop the attempt, and return only when nothing of it is running.

        It must also stop work that an earlier executor launched, and do nothing if no work was
        launched. A task gets `STOP_GRACE` seconds to end by itself. This is the last chance to save
        a stopped task's checkpoint and partial outputs.
        """

    async def measure(self, *, final: bool) -> None:
        """Pass the new part of a trial's log or metrics file to `attempt.meter`.

        If the search stops trials early, this is called repeatedly while the attempt runs. It is
        called with `final` before the outcome is reported. A back end that passes the log to the
        meter as it arrives has nothing to do here for that log. After an exception with `final`,
        the metrics count as incomplete.
        """

    async def close(self) -> None:
        """Release this executor's watches, tasks and files for the attempt.

        It is always the last call. It must not stop the work, which another executor may adopt.
        """


class Backend(Protocol):
    """A place where attempts run. An executor's attempts of one project share one instance."""

    default_slots: int
    """How many attempts run at once, unless the `slots` setting gives another number."""
    namespace: str
    """The Kubernetes namespace, if it has one. It is hashed into every cache key."""
    outlives_executor: bool
    """Whether work goes on when its executor exits, so that another executor can adopt it."""

    async def open(self, executor: ExecutorContext) -> None:
        """Connect and start any background tasks. Raises Refused if it is not configured.

        It is called before any other method. If it raises, it may be called again.
        """

    async def close(self) -> None:
        """Undo `open`. The executor calls it at shutdown, after it has waited for its attempts."""

    def execution(self, attempt: AttemptContext) -> Execution:
        """Create the object that will run `attempt`. This must not launch anything."""

    async def remove_folder(self, folder: Path) -> None:
        """Remove an attempt's local folder, now or soon. The folder may not exist."""

    async def dry_run(self, compilation: Compilation) -> None:
        """Find out before a run starts which parts of its plan this back end would refuse.

        It adds them to the `problems` or the `refusals` of `compilation`.
        """

    async def digest_of(self, dependency: Dependency, lookup_scope: str) -> str | None:
        """The digest that `dependency` would have for an attempt that started now.

        The cache and a resume compare it with the digest that an execution recorded, so both must
        be computed in the same way. Return None if it cannot be known, which counts as a change.

        `lookup_scope` names one epoch of a run, or the check before one resume. Calls with the same
        scope may share an answer that is costly to get.
        """

    async def read_secret(self, namespace: str, name: str, key: str) -> str:
        """A secret that a task in `namespace` could be given, for the executor to use for it.

        An empty namespace is the executor's own. Raises Failed if the secret cannot be read.
        """

    async def look_up(self, question: list[str]) -> Json:
        """Answer one of the compiler's questions about the cluster, such as which kinds it serves.

        Only executors of the Kubernetes back end are asked. Another back end returns None.
        """

    async def diagnose(self) -> list[Finding]:
        """Test what the back end needs, such as its permissions, for `refloat doctor`."""

    async def remove_leftover(self, leftover: Leftover) -> None:
        """Remove an object that an attempt left for later nodes, because its run is ending.

        It may be called twice for one object. A back end that never sets `attempt.leftover` has
        nothing to do.
        """
