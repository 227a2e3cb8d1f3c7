"""The metrics that a task reports in its log, as last values and as curves."""

import json

import pytest

from refloat.common.values import artifact
from refloat.protocol.internal import FileRequest
from refloat_executor import log_queries
from refloat_executor.metrics import reports
from refloat_executor.storage.capped_log import SOURCE_GAP_NOTE

MARK = "reported metrics:"
GAP = SOURCE_GAP_NOTE.decode()


def last_values(folder, text):
    (folder / "log").write_text(text.replace("@", MARK))
    return reports.last_values(folder / "log")


@pytest.mark.parametrize(
    ("log", "metrics", "fault"),
    [
        ("loss=1\n", {}, ""),
        ("@ step=1 loss=2 acc=.5\n@ step=2 loss=1e-05", {"loss": 1e-5, "acc": 0.5}, ""),
        ("@ loss=1, val/acc=-2\r\n", {"loss": 1, "val/acc": -2}, ""),
        ("@ a=1 b=1\n@ a=nan b=-inf\n", {"a": None, "b": None}, ""),
        ("@ loss=1\n@ loss=tensor(2)\n", {"loss": None}, "not name=number"),
        ("@ loss=1\n@ val loss=2\n", {"loss": None}, "not name=number"),
        ("@ loss=1 acc=2 (best)\n", {"loss": 1, "acc": 2}, "not name=number"),
        ("+ echo '@ a=1'\n@ a=1\n++ echo '@ a=2'\n", {"a": 1}, ""),
        (f"+ fit\n{'#' * 200}@ a=1\n", {"a": 1}, ""),
        (f"@ a=1 b=1\n{GAP}@ b=2\n", {"b": 2}, "gap"),
        (f"{GAP}@ a=1\n{GAP}", {}, "gap"),
        (f"{GAP}@ a=1\n", {"a": 1}, ""),
    ],
)
def test_a_metric_has_its_last_value_or_none(tmp_path, log, metrics, fault):
    found = last_values(tmp_path, log)
    assert (found.metrics, bool(found.fault)) == (metrics, bool(fault))
    assert fault in found.fault


def test_the_first_hundred_metrics_stay_up_to_date(tmp_path):
    found = last_values(tmp_path, "".join(f"@ m{n}=1\n" for n in range(101)) + "@ m0=2\n")
    assert (len(found.metrics), found.metrics["m0"]) == (100, 2)
    assert "more than 100" in found.fault


def test_no_report_is_cut_in_two_behind_a_progress_bar(tmp_path, monkeypatch):
    monkeypatch.setattr(reports, "_PIECE", 50)
    monkeypatch.setattr(reports, "_LONGEST_LINE", 40)
    for length in range(100):
        for bar in ("#\r" * length, "#" * length):
            assert last_values(tmp_path, f"{bar}@ loss=12345\n").metrics == {"loss": 12345}


def test_metadata_is_named_after_its_output_only_if_several_have_numbers():
    first = {"a": artifact("x", {"auc": 1, "ok": True, "by": "me"}), "b": artifact("y", {}), "c": 3}
    assert reports.in_metadata(first) == {"auc": 1}
    both = first | {"b": artifact("y", {"auc": 0.5})}
    assert reports.in_metadata(both) == {"a.auc": 1, "b.auc": 0.5}


def test_a_curve_comes_in_parts_that_fit_a_reply_and_waits_for_a_whole_line(tmp_path, monkeypatch):
    monkeypatch.setattr(log_queries, "PIECE", 400)
    monkeypatch.setattr(log_queries, "_SCANNED", 1000)
    whole = "".join(f"noise\n{MARK} step={n} loss={n}\n" for n in range(100))
    (tmp_path / "log").write_text(f"{whole}{MARK} step=100 loss=1")
    request = FileRequest(run_id="r", run_uid="u", node_id="t", attempt=1, wanted="reports")
    rows, has_more = [], True
    while has_more:
        reply = log_queries.answer(request, None, tmp_path)
        assert len(reply) <= 400
        part = json.loads(reply)
        rows, request.offset, has_more = rows + part["rows"], part["offset"], part["has_more"]
    assert rows == [{"step": n, "loss": n} for n in range(100)]
    assert request.offset == len(whole)
