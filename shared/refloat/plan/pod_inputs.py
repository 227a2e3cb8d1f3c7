"""Which of a step's inputs shape its pod, as opposed to being words for its program."""

from collections.abc import Iterator

from refloat.plan.model import Runnable, Task
from refloat.plan.terms import Convert, Term, children, inputs_read


def inputs_affecting_pod(body: Runnable) -> set[str]:
    if isinstance(body, Task):
        terms = [body.image or "", *body.requests.values(), *body.limits.values()]
        terms += [
            *(secret.name for secret in body.secrets.values()),
            *([body.pod.term] if body.pod else []),
        ]
    else:
        terms = [body.manifest.term]
    return inputs_read(leaf for term in terms for leaf in _outside_arguments(term))


def _outside_arguments(term: Term) -> Iterator[Term]:
    """The innermost terms, but for those in places where any text will do."""
    if not children(term):
        yield term
    elif not (isinstance(term, Convert) and term.to == "argument"):
        for child in children(term):
            yield from _outside_arguments(child)
