"""What the manual says that a run does under retries, cancels, a deadline and `finally`.

It shares no code with the scheduler, and has no agenda: after each input it looks at every task
again. It knows only flat pipelines whose tasks are ordered by `after`.
"""

from collections import Counter
from dataclasses import dataclass, field

ENDED = ("succeeded", "failed", "skipped", "cancelled")


@dataclass
class Task:
    name: str
    after: tuple[str, ...] = ()
    limit: int = 0
    system_limit: int = 0
    final: bool = False

    state: str = "waiting"
    """Besides those in ENDED: waiting, running, judging or backing off."""
    attempt: int = 0
    failures: Counter = field(default_factory=Counter)
    may_be_undone: bool = False
    """Whether a `finally` task has run since this one succeeded."""


class RunModel:
    """Each public method is one thing that can happen to a run. Any may come late or twice."""

    def __init__(self, tasks):
        """`tasks` are in an order in which each comes after those that it waits for."""
        self.tasks = {task.name: task for task in tasks}
        self.state, self.is_compiled = "running", False
        self.cancels, self.is_overdue, self.causes = 0, False, []
        self.commands = set()
        self.attempts = {}
        """Every attempt that must have been made. For `finally`, with the state that it is told."""
        self.stops = set()
        """Every attempt that must have been told to stop."""

    def compiled(self):
        self.is_compiled |= self.state == "running"
        self._go_on()

    def started(self, name, attempt):
        if (task := self._current(name, attempt, "running")) and task.final:
            for other in self.tasks.values():
                other.may_be_undone = other.state == "succeeded"

    def ended(self, name, attempt, has_succeeded):
        if task := self._current(name, attempt, "running"):
            failure = "cancelled" if self._is_stopped(task) else "judging"
            task.state = "succeeded" if has_succeeded else failure
            self._go_on()

    def judged(self, name, attempt, verdict):
        if task := self._current(name, attempt, "judging"):
            task.failures[verdict] += 1
            allowed = {"user": task.limit, "system": task.system_limit, "fatal": 0}[verdict]
            task.state = "backing off" if task.failures[verdict] <= allowed else "failed"
            self.causes += [name] * (task.state == "failed")
            self._go_on()

    def backoff_over(self, name, attempt):
        task = self._current(name, attempt, "backing off")
        assert task, "only a task that is backing off gets another attempt"
        task.state = "waiting"

    def deadline(self):
        assert self.awaits_deadline, "the deadline comes once, and only to a run that goes on"
        self.is_overdue = True
        self.causes.append("deadline")

    def waits_ended(self):
        """Follows `backoff_over` and `deadline`, because several waits may end at one moment."""
        self._go_on()

    def cancel(self, command_id):
        if self.state == "running" and command_id not in self.commands:
            self.commands.add(command_id)
            self.cancels += 1
            self._go_on()

    def retry(self, command_id):
        if self.state not in ("failed", "cancelled") or command_id in self.commands:
            return
        self.commands.add(command_id)
        again = {task.name for task in self.tasks.values() if task.state != "succeeded"}
        for _ in self.tasks:
            for task in self.tasks.values():
                before = self._before(task)
                if any(other.name in again for other in before):
                    again.add(task.name)
                if task.name in again and not task.final:
                    again |= {other.name for other in before if other.may_be_undone}
        for task in map(self.tasks.get, again):
            task.state, task.failures, task.may_be_undone = "waiting", Counter(), False
        self.state, self.cancels, self.is_overdue, self.causes = "running", 0, False, []
        self._go_on()

    @property
    def awaits_deadline(self):
        is_stopping = self.cancels or self.is_overdue
        return self.state == "running" and self.is_compiled and not is_stopping

    @property
    def awaits_backoff(self):
        return any(task.state == "backing off" for task in self.tasks.values())

    def _current(self, name, attempt, state):
        task = self.tasks[name]
        return task if (task.attempt, task.state) == (attempt, state) else None

    def _before(self, task):
        return [
            other
            for other in self.tasks.values()
            if other.name in task.after or (task.final and not other.final)
        ]

    def _is_stopped(self, task):
        return self.cancels > 1 if task.final else self.cancels or self.is_overdue

    def _go_on(self):
        if self.state != "running":
            return
        if not self.is_compiled:
            self.state = "cancelled" if self.cancels else "running"
            return
        for task in self.tasks.values():
            before = self._before(task)
            if task.state in ENDED:
                continue
            if self._is_stopped(task):
                if task.state == "running":
                    self.stops.add((task.name, task.attempt))
                else:
                    task.state = "cancelled"
            elif task.state == "waiting" and all(other.state in ENDED for other in before):
                if task.final or all(other.state == "succeeded" for other in before):
                    task.state, task.attempt = "running", task.attempt + 1
                    told = self._state_for_finally() if task.final else None
                    self.attempts[task.name, task.attempt] = told
                else:
                    task.state = "skipped"
        if all(task.state in ENDED for task in self.tasks.values()):
            self.state = "cancelled" if self.cancels else "failed" if self.causes else "succeeded"

    def _state_for_finally(self):
        """It is about the other tasks, so a cancel counts only if it has stopped one of them."""
        states = {task.state for task in self.tasks.values() if not task.final}
        if self.cancels and "cancelled" in states:
            return "cancelled"
        return "failed" if self.is_overdue or "failed" in states else "succeeded"
