import io

from rich.console import Console

from refloat.display.progress import _fitted
from refloat.plan.search import Objective, Trial
from refloat.runs.models import Node, Run


def test_a_long_search_keeps_its_running_trials_and_its_best_on_the_screen():
    params = {f"parameter-{n}": 0.123456 for n in range(4)}
    objective = Objective(metric="loss", maximize=False)
    nodes = [Node(id="tune", state="running", items=41, objective=objective)]
    for number, state in enumerate(["succeeded", "failed"] * 20 + ["running"]):
        metrics = {"loss": number} if state == "succeeded" else {}
        trial = Trial(number=number, params=params, state=state, metrics=metrics)
        nodes.append(
            Node(id=f"tune[{number}]", parent="tune", state=state, trial=trial, tolerated=True)
        )
    console = Console(file=io.StringIO(), width=80, height=24)
    console.print(_fitted(Run(run_id="r", state="running", nodes=nodes), console))
    shown = console.file.getvalue()
    assert len(shown.splitlines()) < 24
    assert ("tune[40]" in shown, "Best: tune[0]" in shown) == (True, True)
