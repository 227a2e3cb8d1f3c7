"""Translating Katib's success and failure conditions, which are written in GJSON."""

import pytest

from refloat.common.problems import Invalid
from refloat.plan.resource_kinds import holds
from refloat_compiler.frontends.katib.gjson import translate

STATUS = {
    "phase": "Done",
    "replicas": {"ready": 3},
    "conditions": [
        {"type": "Ready", "status": "False"},
        {"type": "Complete", "status": "True", "about": {"n": 2}},
    ],
}


@pytest.mark.parametrize(
    ("condition", "value"),
    [
        ('status.conditions.#(type=="Complete")#|#(status=="True")#', True),
        ('status.conditions.#(type=="Ready")#|#(status=="True")#', False),
        ('status.[@this].#(phase=="Done")#', True),
        ('status.[@this].#(phase=="Failed")#', False),
        ('status.conditions.#(type%"Comp*")', True),
        ('status.conditions.#(type!%"*e*")#', False),
        ("status.conditions.#(about.n>1)#", True),
        ("status.[@this].#(replicas.ready>=4)#", False),
        ('status.conditions.#(absent!="x")#', False),
        ('status.conditions.#(type=="Complete")#.about', True),
        ('status.conditions.#(type=="Ready")#.about', False),
        ("status.replicas", True),
        ("status.conditions.1", True),
    ],
)
def test_gjson(condition, value):
    assert holds(translate(condition), {"status": STATUS}) is value
    assert holds(translate(condition), {}) is False


@pytest.mark.parametrize(
    "condition",
    ["status.phase", 'status.phase=="Succeeded"', 'status.conditions.#(type=="A"||type=="B")#'],
)
def test_a_condition_that_could_never_hold_is_refused(condition):
    with pytest.raises(Invalid, match="status"):
        translate(condition)
