"""A search on a bus that repeats, delays and reorders, with a scheduler that crashes."""

import json
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from refloat.plan.search import Study, Trial, from_page
from refloat_scheduler.core.searches import trials_so_far
from refloat_scheduler.core.state import SearchState
from tests.support.compiling import compile_text
from tests.support.examples import examples
from tests.support.simulation import Simulation, deliver_at_random, replay, snapshot


class Searching(Simulation):
    def outputs(self, request):
        return {"loss": float(request.inputs["item.x"])}


@examples(60)
@given(
    st.data(), st.booleans(), st.sampled_from([{}, {"trials": 3}, {"goal": 2}, {"max_failures": 1}])
)
def test_no_point_is_tried_twice_and_no_trial_outlives_the_search(data, nested, limits):
    leaf = {"command": ["fit", "${{ item.x }}"], "outputs": {"loss": "float"}, "timeout": 60}
    search = {"space": {"x": [5, 4, 3, 2, 1]}, "minimize": "loss", "algorithm": "grid", **limits}
    task = {"search": search, "parallelism": 2, **({"tasks": {"fit": leaf}} if nested else leaf)}
    fates = data.draw(
        st.lists(st.sampled_from(["ok", "ok", "user", "system", "hang"]), min_size=5, max_size=5)
    )
    plan = compile_text(json.dumps({"tasks": {"t": task}})).plan
    simulation = Searching(
        plan, lambda node, attempt: fates[int(node[2])] if attempt == 1 else "ok"
    )
    deliver_at_random(
        simulation,
        data,
        ["deliver"] * 12 + ["repeat", "repeat", "timer", "crash", "cancel", "retry"],
    )
    assert simulation.run.summary.finished
    assert snapshot(replay(simulation.journal)) == snapshot(simulation.run)
    live, points = set(), []
    for event in simulation.journal:
        if event.type == "TrialsProposed":
            points += [point["x"] for point in event.points]
        elif event.type == "NodeScheduled":
            live.add(event.node_id)
            assert len(live) <= 2
        elif event.type in ("NodeSucceeded", "NodeFailed"):
            live.remove(event.node_id)
        elif event.type == "NodeFinished" and event.node_id == "t":
            assert not live
    assert points == [5, 4, 3, 2, 1][: min(len(points), limits.get("trials", 5))]
    if simulation.run.summary.state == "succeeded":
        outputs = simulation.run.nodes["t"].outputs
        done = [
            trial["params"]["x"] for trial in outputs["trials"] if trial["state"] == "succeeded"
        ]
        assert outputs["best"]["params"]["x"] == min(done)


def test_the_tuner_is_asked_only_a_few_times_for_points_that_do_not_depend_on_results():
    search = {"space": {"x": list(range(100))}, "minimize": "loss", "algorithm": "grid"}
    task = {"search": search, "command": ["fit", "${{ item.x }}"], "outputs": {"loss": "float"}}
    simulation = Searching(compile_text(json.dumps({"tasks": {"t": task}})).plan, lambda *_: "ok")
    simulation.drain()
    trials = simulation.run.nodes["t"].outputs["trials"]
    assert [each["params"]["x"] for each in trials] == list(range(100))
    assert sum(event.type == "TrialsWanted" for event in simulation.journal) <= 9


def test_the_tuner_is_told_of_a_trial_that_ends_again_after_its_page_was_written():
    study = Study(
        space={},
        objective={"metric": "m", "maximize": True},
        strategies={},
        collector={"names": []},
    )
    search = SearchState(study)
    frame = SimpleNamespace(search=search, items=[{"x": n} for n in range(600)])

    def states():
        return [trial.state for page in trials_so_far(frame) for trial in from_page(page)]

    for number in range(599):
        search.record(Trial(number=number, params=frame.items[number], state="failed"))
    assert (states(), len(search.pages)) == (["failed"] * 599 + ["running"], 2)
    search.forget(300)
    assert states() == ["failed"] * 300 + ["running"] + ["failed"] * 298 + ["running"]
    search.record(Trial(number=300, params=frame.items[300], state="succeeded"))
    assert (states().index("succeeded"), len(states())) == (300, 600)


class Breeding(Simulation):
    def outputs(self, request):
        own = f"{request.inputs.get('$checkpoint', '')}/{request.node_id}"
        return {"loss": float(request.inputs["item.x"]), "checkpoint": {"uri": own}}


@examples(40)
@given(st.data())
def test_with_pbt_each_trial_that_succeeds_has_its_parents_checkpoint(data):
    search = {"space": {"x": [1, 2, 3]}, "minimize": "loss", "trials": 6, "seed": 1}
    search["algorithm"] = {"name": "pbt", "population": 2}
    task = {"search": search, "parallelism": 2, "timeout": 60}
    task |= {"command": ["fit", "${{ item.x }}"], "outputs": {"loss": "float"}}
    fates = data.draw(
        st.lists(st.sampled_from(["ok", "ok", "user", "hang"]), min_size=6, max_size=6)
    )
    simulation = Breeding(
        compile_text(json.dumps({"tasks": {"t": task}})).plan,
        lambda node, attempt: fates[int(node[2])] if attempt == 1 else "ok",
    )
    deliver_at_random(
        simulation, data, ["deliver"] * 12 + ["repeat", "timer", "crash", "cancel", "retry"]
    )
    assert simulation.run.summary.finished
    assert snapshot(replay(simulation.journal)) == snapshot(simulation.run)
    for node in simulation.run.nodes.values():
        if node.parent and node.outcome == "succeeded":
            expected = f"{node.parent.outputs['checkpoint']['uri']}/{node.id}"
            assert node.outputs["checkpoint"]["uri"] == expected
