"""The Typer application, and the `command` decorator that does what every command needs.

The decorator adds the flags for settings, sets up logging, runs the command on an event loop,
cancels it on a signal, and turns errors into messages and exit codes.
"""

import asyncio
import gc
import inspect
import logging
import os
import signal
import sys
from collections.abc import Callable, Coroutine
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Final, TypeAlias, TypeVar

import structlog
import typer
import uvloop

from refloat.common.errors import RefloatError, Refused, Unreachable
from refloat.common.values import valid_unicode
from refloat.config.home import disk_full, is_about_full_disk
from refloat.config.settings import load_client_settings, load_settings
from refloat.display import reports
from refloat.display.text import console, plain, print_json

Body: TypeAlias = Callable[..., Coroutine[Any, Any, int]]
"""A command: it takes the settings and its own arguments, and returns the exit code."""
B = TypeVar("B", bound=Body)


_SETTING_FLAGS: Final[dict[str, tuple[Any, str]]] = {
    "project": (str, "The project. By default it is `default`, or your only one."),
    "nats_url": (str, "The NATS server. Without one, Refloat starts its own."),
    "home": (Path, "Where local state is kept."),
    "backend": (str, "process (the default) or kubernetes."),
    "namespace": (str, "The namespace for pods."),
    "store": (str, "A folder or an fsspec URL for artifacts and logs."),
    "slots": (int, "How many attempts run at once."),
}
"""The settings that every command also takes as flags, with their types and their help."""
_FOR_EXECUTORS: Final = ("namespace", "store", "slots")
_OUTCOMES: Final = {"deploy": "Nothing was stored", "approve": "It is still waiting"}
"""What to say after a list of problems, for the commands that are not about starting a run."""
_SIGNALS: Final = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

app = typer.Typer(
    help="Run ML pipelines as local processes or on Kubernetes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"refloat {version('refloat')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def command(
    name: str | None = None,
    *,
    service: bool = False,
    is_client: bool = True,
    group: typer.Typer = app,
) -> Callable[[B], B]:
    """Register a coroutine whose first argument is the settings, and whose result is the exit code.

    A `service` logs what it does, and a signal is its normal way to end, with the exit code 0.
    Unless a command is that, or not `is_client`, it goes to the gateway of `refloat login`.
    """

    def register(body: B) -> B:
        def invoke(**arguments: Any) -> None:
            given = {setting: arguments.pop(setting) for setting in _SETTING_FLAGS}
            configure_logging(service)
            try:
                load = load_client_settings if is_client and not service else load_settings
                settings = load(**given)
                if (
                    settings.url
                    and not service
                    and (unused := [n for n in _FOR_EXECUTORS if given[n]])
                ):
                    message = (
                        f"--{unused[0]} has no effect at {settings.url}, whose operator sets it"
                    )
                    raise Refused("invalid", f"{message}. Leave it out.")
                if not (settings.nats_url or "").startswith("ws"):
                    import_nats_without_aiohttp()
                code = uvloop.run(_run_until_signal(body(settings, **arguments), service))
            except RefloatError as error:
                code = _report_error(error, arguments, body.__name__)
            except BrokenPipeError:  # As in `refloat logs RUN | head`.
                # Otherwise Python's last flush at exit would fail too, and print an error.
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
                code = 128 + signal.SIGPIPE
            except (TimeoutError, ConnectionError) as error:
                code = _report_error(Unreachable(f"the bus does not answer ({error!r})"), arguments)
            except Exception as error:  # Any write can meet a full disk, here or in the server.
                if not is_about_full_disk(error):
                    raise
                place = getattr(error, "filename", None) or "REFLOAT_HOME, or of the output,"
                code = _report_error(disk_full(place), arguments)
            gc.freeze()  # This spares the garbage collection of every object at exit.
            raise typer.Exit(code)

        # Typer builds the command's options from the signature of the function that it is given.
        own_parameters = list(inspect.signature(body).parameters.values())[1:]
        parameters = [*own_parameters, *(_flag(setting) for setting in _SETTING_FLAGS)]
        invoke.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        invoke.__annotations__ = {each.name: each.annotation for each in parameters}
        group.command(name or body.__name__, help=inspect.getdoc(body))(invoke)
        return body

    return register


def import_nats_without_aiohttp() -> None:
    """Import nats-py while aiohttp is hidden, which saves a quarter of a second at each start.

    nats-py imports aiohttp if it can, and uses it only for WebSocket URLs. A None in `sys.modules`
    makes that import fail, which nats-py accepts. tests/unit/cli/test_imports.py pins this.
    """
    if "aiohttp" not in sys.modules:
        sys.modules["aiohttp"] = None  # type: ignore[assignment]
        try:
            import_module("nats")
        finally:
            del sys.modules["aiohttp"]


def _flag(setting: str) -> inspect.Parameter:
    kind, meaning = _SETTING_FLAGS[setting]
    option = typer.Option(
        help=f"{meaning} Or REFLOAT_{setting.upper()}.", rich_help_panel="Settings"
    )
    annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(
        setting, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


async def _run_until_signal(body: Coroutine[Any, Any, int], service: bool) -> int:
    """Run a command and return its exit code.

    A signal cancels the command, which then stops what it started, in order. A second signal
    cancels it again, which cuts short whatever it is waiting for.
    """
    task = asyncio.create_task(body)
    received: list[int] = []

    def on_signal(number: int) -> None:
        received.append(number)
        task.cancel()

    asyncio.get_running_loop().set_exception_handler(on_loop_error)
    for number in _SIGNALS:
        is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) is signal.SIG_IGN
        if not is_under_nohup:
            asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
    try:
        return await task
    except asyncio.CancelledError:
        return 0 if service else 128 + received[0]


def on_loop_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Report an error of the event loop, except for one that is only noise.

    uvloop prints a traceback if TLS has something to send on a socket that has just closed. The
    code that uses the connection learns of its loss in the usual way, so there is nothing to
    report.
    """
    is_tls = context["message"] == "Fatal error on SSL protocol"
    # The transport cannot be asked, as `is_closing` stays false if uvloop itself has closed it.
    if not (is_tls and str(context.get("exception")).endswith("the handler is closed")):
        loop.default_exception_handler(context)


def _report_error(error: RefloatError, arguments: dict[str, Any], name: str = "") -> int:
    """Print an error. Returns the exit code: 2 if it was refused, and 3 if nothing answered."""
    refused = isinstance(error, Refused)
    problems = error.problems if isinstance(error, Refused) and error.code == "invalid" else []
    if problems:
        source = str(arguments.get("file") or arguments.get("run_id") or arguments["name"])
        outcome = _OUTCOMES.get(name, "Nothing was run")
        console(stderr=True).print(*reports.problems(source, problems, outcome), sep="\n")
    else:
        console(stderr=True).print(plain("error: ", "bold red") + plain(str(error)))
    if arguments.get("as_json"):
        code = error.code if isinstance(error, Refused) else "unreachable"
        message = valid_unicode(str(error))
        print_json({"error": {"code": code, "message": message}, "problems": problems})
    return 2 if refused else 3


def configure_logging(service: bool) -> None:
    """Log to standard error. A `service` logs at INFO, as JSON unless that is a terminal.

    Any other command logs only errors, because its user need not know of the embedded services.
    """
    renderers: list[Any] = [
        structlog.processors.TimeStamper("%H:%M:%S", utc=False),
        structlog.dev.ConsoleRenderer(
            colors=sys.stderr.isatty(), exception_formatter=structlog.dev.plain_traceback
        ),
    ]
    if service and not sys.stderr.isatty():
        renderers = [
            structlog.processors.TimeStamper("iso", key="time"),
            structlog.processors.format_exc_info,
            structlog.processors.JSONRenderer(),
        ]
    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,
            structlog.processors.add_log_level,
            *renderers,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(
            logging.INFO if service else logging.ERROR
        ),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )
