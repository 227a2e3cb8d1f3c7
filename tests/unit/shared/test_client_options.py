"""The clients spell out their options for type checkers. These must match the commands' fields."""

import inspect

import pytest

from refloat import BlockingClient, Client
from refloat.client.asynchronous import RetryOptions
from refloat.protocol.events import Event, RunCancelRequested, RunRetryRequested, RunSubmitted

SET_BY_THE_CLIENT = {*Event.model_fields, "command_id", "traceparent", "local", "project", "by"}
FROM_THE_PIPELINE = {"source", "files", "pipelines", "codebase", "git"}


def options_of(command):
    return command.model_fields.keys() - SET_BY_THE_CLIENT - FROM_THE_PIPELINE


def arguments_of(method):
    return inspect.signature(method).parameters.keys() - {"self", "run_id"}


def test_retry_has_an_option_for_each_field():
    # `dry_run` is the difference between `retry` and `forecast`.
    fields = options_of(RunRetryRequested) - {"dry_run"}
    assert set(RetryOptions.__annotations__) == fields | {"pipeline", "as_submitted"}


def test_submit_has_an_argument_for_each_field():
    # A new run has no epoch to compare, and only the triggers service names a trigger.
    fields = options_of(RunSubmitted) - {"if_epoch", "trigger"}
    assert arguments_of(Client.submit) == fields | {"pipeline", "templates"}


def test_cancel_has_an_argument_for_each_field():
    assert arguments_of(Client.cancel) == options_of(RunCancelRequested)


@pytest.mark.parametrize(
    "name", [name for name in vars(BlockingClient) if not name.startswith("_") and name != "close"]
)
def test_both_clients_take_the_same_arguments(name):
    blocking, asynchronous = (inspect.signature(getattr(c, name)) for c in (BlockingClient, Client))
    assert list(blocking.parameters.values()) == list(asynchronous.parameters.values())
