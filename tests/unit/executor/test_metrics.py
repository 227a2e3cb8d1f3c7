"""Reading a trial's metrics from text, JSON lines and TensorBoard's event files."""

import pytest

from refloat.plan.search import Collector
from refloat_executor.masking import Mask
from refloat_executor.metrics.meter import Meter


def measure(*pieces, **collector):
    """What a meter for `loss` finds in a log that arrives in these pieces."""
    meter = Meter(Collector(names=["loss"], **collector))
    for piece in pieces:
        meter.feed("log", piece.encode())
    return meter.finish(Mask())


@pytest.mark.parametrize(
    ("text", "latest"),
    [
        ("epoch=1 loss=0.5 acc=0.9", 0.5),
        ("loss: 0.3", 0.3),
        ("{'loss': 2, 'lr': 1}", 2),
        ("loss=0.2\nthe last loss: 5 was bad", 0.2),
        ("loss = 1.e-3", 0.001),
        ("loss=1 val/loss=2 val_loss=3", 1),
        ("\x1b[32mloss\x1b[0m=-4\rloss=-5", -5),
        ("loss=0.1\nloss=nan", None),
        ("loss=", None),
        ("loss=1,234.5", 1234.5),
        ("loss=-1,234,567, acc=1", -1234567),
        ("loss=1_000", 1000),
        ("loss=1'234.5", 1234.5),
        ("loss=95%", 95),
        ("loss=\u22122.5e-3.", -0.0025),
        ("loss=12ms", 12),
        ("loss=0.5,acc=1", 0.5),
        ("loss=1,2nd=3", 1),
        ("loss=0.5, 7 left", 0.5),
        ("loss=2 100%|##|", 2),
    ],
)
def test_the_latest_value_is_read_from_text(text, latest):
    assert measure(text).metrics.get("loss", {}).get("latest") == latest


@pytest.mark.parametrize(
    "value",
    ["1,5", "1,234", "0,125.5", "1.234,5", "1 234.5", "1_0", "1.2.3", "1.5k", "2GiB", "9/10", "1:30", "1m30s", "0x1F", "1.5x10^3", "1.0D-03"],
)  # fmt: skip
def test_what_could_be_several_numbers_is_not_read_as_one(value):
    assert measure(f"loss={value}").metrics == {}
    assert measure(f"loss={value}", patterns=["(loss)=(.*)"]).metrics == {}
    assert measure(f"loss=3\nloss={value}").metrics == {}
    assert measure(f"loss={value}\nloss=3").metrics == {"loss": {"latest": 3}}


def test_a_number_that_is_split_between_reads_is_read_whole():
    assert measure("loss=3\nloss=0.1", "25\nloss=2").metrics == {
        "loss": {"latest": 2, "min": 0.125, "max": 3}
    }


def test_json_takes_numbers_and_text_and_skips_a_bad_line():
    found = measure('{"loss": 1}\nwarning\n{"loss": "0.5"}\n{"loss": true}', format="json")
    assert found.metrics["loss"] == {"latest": 0.5, "min": 0.5, "max": 1}


def test_a_custom_pattern_replaces_the_default_one():
    assert (
        measure("{name: loss, value: 4} loss=9", patterns=[r"name: (\w+), value: (\d+)"]).metrics[
            "loss"
        ]["latest"]
        == 4
    )


def test_event_files_as_a_real_writer_makes_them(tmp_path):
    from tensorboardX import SummaryWriter

    for folder, values in (("train", [3, 2]), ("test", [0.5, 0.25, 0.75])):
        with SummaryWriter(str(tmp_path / folder)) as writer:
            writer.add_text("loss", "not a number")
            for step, value in enumerate(values):
                writer.add_scalar("loss", value, step)
    with next((tmp_path / "test").iterdir()).open("ab") as cut_off:
        cut_off.write(b"\x40\0\0\0\0\0\0\0abcd\x09")
    meter = Meter(Collector(names=["test/loss"], format="tensorboard"))
    meter.read_local(tmp_path)
    assert meter.finish(Mask()).metrics == {"test/loss": {"latest": 0.75, "min": 0.25, "max": 0.75}}
