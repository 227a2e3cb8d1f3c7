"""The phases of a node, and the one table of the transitions between them.

`frames.move` is the only code that changes a node's phase, and it refuses a new event that needs a
move which this table does not allow. `scripts/generate` draws docs/explanation/node-phases.md from
the same table, so the diagram cannot drift from the code.
"""

from enum import Enum


class Phase(Enum):
    """Where a node is in its life. Each value describes the phase, for the docs."""

    BLOCKED = "The node waits for the nodes that it comes after. Every node starts here"
    QUEUED = "The node could start, but its group's `parallelism` is used up"
    READY = "The node's condition and inputs are evaluated as soon as its run has room"
    COMPILING = "The node waits for the compiler to make a graph of a source that the run has made"
    IN_LINE = "The node waits for the pools that it needs"
    AT_GATE = "The node waits for an approval, or sleeps"
    ATTEMPTING = "An attempt is waiting for an executor, or is running"
    JUDGING = "The node has failed, and waits for the retry service's verdict"
    BACKING_OFF = "The node waits for the timer of its next attempt"
    OPEN = "The node is a group, a loop or a search, and the nodes inside it are under way"
    ENDING = "The node has nothing left to wait for, and its outcome is about to be recorded"
    FINISHED = "The node's outcome is in the journal, and the nodes after it can go on"


class Transition(Enum):
    """A row of the table: the phases that it may leave, the one it enters, and when it happens."""

    # fmt: off
    QUEUE = ((Phase.BLOCKED,), Phase.QUEUED,
             "All nodes before it have ended, and its group is full")
    ADMIT = ((Phase.BLOCKED, Phase.QUEUED), Phase.READY,
             "All nodes before it have ended, and its group has room")
    SKIP = ((Phase.BLOCKED,), Phase.ENDING,
            "A node that it comes after has failed or was cancelled")
    SCHEDULE = ((Phase.READY,), Phase.ATTEMPTING,
                "`NodeScheduled` sends an attempt to the executors")
    COMPILE = ((Phase.READY,), Phase.COMPILING,
               "`GraphWanted` sends the source of a `pipeline_from` to the compiler")
    COMPILED = ((Phase.COMPILING,), Phase.READY,
                "The compiler reports `GraphCompiled`")
    ASK_POOL = ((Phase.READY,), Phase.IN_LINE,
                "`PoolWanted` enters the node in the ledger of pools")
    GRANT = ((Phase.IN_LINE,), Phase.READY,
             "`PoolAnswered` grants the pools")
    REACH_GATE = ((Phase.READY,), Phase.AT_GATE,
                  "`GateReached` begins an approval or a sleep")
    LEAVE_GATE = ((Phase.AT_GATE,), Phase.ENDING,
                  "`GateClosed` records an answer, the end of the time, or a cancel")
    ENTER = ((Phase.READY,), Phase.OPEN,
             "`NodeEntered` opens a group, or `NodeExpanded` a loop or a search")
    SUCCEED = ((Phase.ATTEMPTING,), Phase.ENDING,
               "An executor reports `NodeSucceeded`")
    FAIL = ((Phase.ATTEMPTING, Phase.READY, Phase.COMPILING, Phase.IN_LINE, Phase.ENDING),
            Phase.JUDGING,
            "An executor reports `NodeFailed`, or the scheduler finds a failure in the node's "
            "inputs, its source, its pools or its result")
    BACK_OFF = ((Phase.JUDGING,), Phase.BACKING_OFF,
                "`FailureJudged` grants another attempt")
    GIVE_UP = ((Phase.JUDGING,), Phase.ENDING,
               "`FailureJudged` grants none: the verdict is `fatal`, or the budget is spent")
    RETRY = ((Phase.BACKING_OFF,), Phase.READY,
             "The timer delivers `RetryRequested`")
    CLOSE = ((Phase.OPEN,), Phase.ENDING,
             "The last node inside it has finished")
    CANCEL = ((Phase.BLOCKED, Phase.QUEUED, Phase.READY, Phase.COMPILING, Phase.JUDGING,
               Phase.BACKING_OFF, Phase.IN_LINE), Phase.ENDING,
              "Its run, trial, group or loop is being stopped, and it has no attempt to wait for")
    STOP = ((Phase.ATTEMPTING, Phase.READY, Phase.ENDING), Phase.ENDING,
            "`NodeFailed` comes while its run or its trial is being stopped, so no verdict follows")
    FINISH = ((Phase.ENDING, Phase.READY), Phase.FINISHED,
              "`NodeFinished` records the outcome. A ready node finishes at once if it is skipped "
              "by its condition or a missing input, or if its earlier result is kept")
    ABANDON = ((Phase.BLOCKED, Phase.QUEUED, Phase.READY, Phase.COMPILING, Phase.ATTEMPTING,
                Phase.JUDGING, Phase.BACKING_OFF, Phase.OPEN, Phase.ENDING, Phase.IN_LINE,
                Phase.AT_GATE), Phase.FINISHED,
               "Its run is ended at once, by a forced cancel or after a fault in the scheduler")
    RESET = ((Phase.FINISHED, Phase.BLOCKED), Phase.BLOCKED,
             "A resume has the node decided again")
    REOPEN = ((Phase.FINISHED,), Phase.OPEN,
              "A resume continues a group, a loop or a search where it stopped")
    # fmt: on

    def __init__(self, sources: tuple[Phase, ...], target: Phase, when: str) -> None:
        self.sources, self.target, self.when = sources, target, when


class IllegalTransition(Exception):
    """A bug in the core. The writer drops the state, and does not commit the event."""

    def __init__(self, node_id: str, phase: Phase, transition: Transition) -> None:
        allowed = " or ".join(each.name for each in transition.sources)
        super().__init__(f"{transition.name} needs {node_id} to be {allowed}, not {phase.name}")
