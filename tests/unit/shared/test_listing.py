"""Filtering, sorting and paging the list of runs."""

from datetime import UTC, datetime, timedelta

import pytest
from pydantic_core import to_json

from refloat.runs.listing import Row, page_of
from refloat.runs.models import ListedRun
from refloat.runs.views import RunQuery

RUNS = {
    "a": {"state": "succeeded", "metrics": {"auc": 9}, "params": {"n": 10}, "labels": {"k": "v"}},
    "b": {"state": "failed", "metrics": {"auc": None}, "params": {"n": "x"}, "submitted_by": "bo"},
    "c": {"pipeline": "nightly@2", "metrics": {"auc": 10}, "params": {"n": 9}, "labels": {"k": ""}},
    "d": {"name": "My Report", "approvals": 1, "params": {"n": None}},
}


def row(day, run_id, fields):
    """Each run starts a day after the one before it, and takes an hour less."""
    start = datetime(2020, 1, day, tzinfo=UTC)
    times = {"started_at": start, "finished_at": start + timedelta(hours=9 - day)}
    return Row(3 * day, to_json(ListedRun(**{"run_id": run_id, "name": "train"} | times | fields)))


ROWS = [row(day, *each) for day, each in enumerate(RUNS.items(), 1)][::-1]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ({}, "dcba"),
        ({"name": "train"}, "ba"),
        ({"name": "nightly"}, "c"),
        ({"pipeline": "nightly@2"}, "c"),
        ({"pipeline": "nightly@1"}, ""),
        ({"pipeline": "train"}, ""),
        ({"name": "train", "state": "failed", "by": "bo"}, "b"),
        ({"label": ["k"]}, "ca"),
        ({"label": ["k="]}, "c"),
        ({"label": ["k=v", "other"]}, ""),
        ({"waiting": True}, "d"),
        ({"search": "my rep"}, "d"),
        ({"since": "2020-01-02", "until": "2020-01-04"}, "cb"),
        ({"since": "2020-01-03T00:00:00-01:00"}, "d"),
        ({"sort": "started"}, "abcd"),
        ({"sort": "-duration"}, "abcd"),
        ({"sort": "metrics.auc"}, "acdb"),
        ({"sort": "-metrics.auc"}, "cadb"),
        ({"sort": "params.n"}, "cabd"),
        ({"sort": "-params.n"}, "acbd"),
        ({"sort": "-labels.k", "label": ["k"]}, "ac"),
    ],
)
def test_the_pages_of_a_query_have_each_of_its_runs_once(query, expected):
    for limit in (1, 3, 4):
        pages = [page_of(ROWS, RunQuery(**query, limit=limit))]
        while pages[-1].next:
            pages.append(page_of(ROWS, RunQuery(**query, limit=limit, cursor=pages[-1].next)))
        assert "".join(run.run_id for page in pages for run in page.runs) == expected
        assert {page.total for page in pages} == {len(expected)}
