"""Console output: messages and progress bars on stderr; paths, JSON and tables on stdout."""

import atexit
import json
import math
import os
import re
import shutil
import sys
import textwrap
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from typing import Annotated, Any, NoReturn

import typer

from uavcv.core.errors import UavcvError, UavcvWarning, strip_hidden_prefixes
from uavcv.core.inputs import start_tracking
from uavcv.core.output import wrap_write_errors
from uavcv.core.urls import redact_urls

# Limits keep a problem that affects every image from flooding stderr.
_MAX_WARNINGS, _MAX_REPEATED_ERRORS = 20, 10
_CONTROL_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160))}


@dataclass
class ConsoleState:
    quiet: bool = False
    debug: bool = False
    crs: str | None = None
    centroids: bool = False
    failed: bool = False
    is_streaming: bool = False
    """Whether stdout is an object stream that has not been written to its end."""
    image_count: int = 0
    """The number of input images, if it is known in advance."""
    seen_errors: set[str] = field(default_factory=set)
    has_suppressed_errors: bool = False
    seen_warnings: set[str] = field(default_factory=set)
    progress_bar: Any = None


state = ConsoleState()


def _make_flag_callback(name: str) -> Callable[[bool], None]:
    def callback(enabled: bool) -> None:
        setattr(state, name, enabled or getattr(state, name))

    return callback


Quiet = Annotated[
    bool,
    typer.Option(
        "--quiet", "-q", callback=_make_flag_callback("quiet"), help="Print only errors on stderr."
    ),
]
Debug = Annotated[
    bool, typer.Option("--debug", callback=_make_flag_callback("debug"), help="Show tracebacks.")
]


def reset_state() -> None:
    vars(state).update(vars(ConsoleState()))
    start_tracking()
    warnings.simplefilter("always", UavcvWarning)
    warnings.showwarning = _show_warning


def ensure_standard_streams() -> None:
    """Reopen closed standard streams, or the next opened file would reuse their descriptors."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: PTH123, SIM115


def suppress_native_stderr() -> None:
    """Redirect descriptor 2 to the null device: GDAL and libtiff print errors they also raise."""
    sys.stderr = os.fdopen(os.dup(2), "w", 1, sys.stderr.encoding, "backslashreplace")
    with open(os.devnull, "wb") as devnull:  # noqa: PTH123
        os.dup2(devnull.fileno(), 2)


def exit_process(status: int) -> NoReturn:
    """Exit immediately. Unloading libraries is slow, and a thread may be blocked on stdin."""
    atexit._run_exitfuncs()
    if status and state.is_streaming and not sys.stdout.isatty():
        with suppress(OSError):
            _print_failure_record(status)
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(status)


def _print_failure_record(status: int) -> None:
    """End the stream with a failed metadata record, since a pipe carries no exit status."""
    error = f"an earlier command in the pipeline ended with status {status}"
    properties = {"kind": "picture", "image": None, "status": "failed", "error": error}
    record = {"type": "Feature", "geometry": None, "properties": properties}
    print(json.dumps(record, separators=(",", ":")))


def _get_message_key(message: str) -> str:
    """Drop a frame's index, so that a message about every frame of a video is printed once."""
    return message if state.debug else re.sub(r"#\d+(?=: )", "", message, count=1)


def _show_warning(
    message: Warning | str, category: type[Warning], *location: Any, **_: Any
) -> None:
    key = _get_message_key(str(message))
    if (category is UavcvWarning or state.debug) and key not in state.seen_warnings:
        state.seen_warnings.add(key)
        if len(state.seen_warnings) <= _MAX_WARNINGS or state.debug:
            log_message(str(message))
        elif len(state.seen_warnings) == _MAX_WARNINGS + 1:
            log_message("more warnings were suppressed; --debug shows them all")


def report_error(message: str) -> None:
    """Print an error and set the exit status to 1, without stopping the command."""
    state.failed = True
    _print_stderr(message)


def report_repeated_error(message: str) -> None:
    """Report an error that may recur for every image, up to `_MAX_REPEATED_ERRORS` times."""
    key, seen_errors = _get_message_key(message), state.seen_errors
    if state.debug or (key not in seen_errors and len(seen_errors) < _MAX_REPEATED_ERRORS):
        seen_errors.add(key)
        report_error(message)
    elif not state.has_suppressed_errors:
        state.has_suppressed_errors = True
        report_error(
            "more images failed; their records contain the errors, and --debug shows them all"
        )


def log_message(message: str) -> None:
    if not state.quiet:
        _print_stderr(message)


def _print_stderr(message: str) -> None:
    if state.progress_bar is not None:
        state.progress_bar.clear()
    with suppress(UavcvError), wrap_write_errors("stderr"):  # A log on a full disk is not fatal.
        print(
            f"uavcv: {redact_urls(strip_hidden_prefixes(message)).translate(_CONTROL_ESCAPES)}",
            file=sys.stderr,
            flush=True,
        )


@contextmanager
def show_progress(unit: str) -> Iterator[Callable[[str, float, float], None]]:
    """Show a progress bar on a terminal, and yield its callback `(name, done, total)`."""
    if state.quiet or not sys.stderr.isatty():
        yield lambda name, done, total: None
        return
    from tqdm import tqdm

    tqdm.monitor_interval = 0  # The monitor thread would prevent forking.

    def update_bar(name: str, done: float, total: float) -> None:
        bar.total = total
        bar.set_description(name.translate(_CONTROL_ESCAPES), refresh=False)
        bar.update(done - bar.n)

    with tqdm(unit=unit, leave=False, dynamic_ncols=True, delay=0.3) as bar:
        state.progress_bar = bar
        try:
            yield update_bar
        finally:
            state.progress_bar = None


@contextmanager
def show_logged_progress(unit: str) -> Iterator[Callable[[str, float, float], None]]:
    """As `show_progress`, but without a terminal, log every 5% of a `total` of 20 or more."""
    logged_step = 0

    def report_progress(description: str, done: float, total: float) -> None:
        nonlocal logged_step
        on_progress(description, done, total)
        if (
            not sys.stderr.isatty()
            and total >= 20
            and (step := int(20 * done / total)) > logged_step
        ):
            logged_step = step
            log_message(f"{done / total:.0%}: {description or f'{done} of {total}{unit}'}")

    with show_progress(unit) as on_progress:
        yield report_progress


def print_json(data: Any) -> None:
    print(json.dumps(data, allow_nan=False), flush=True)


def print_path(path: os.PathLike[str] | str) -> None:
    # Attribute a write error to stdout, not to the open output file.
    with wrap_write_errors("stdout"):
        sys.stdout.buffer.write(os.fsencode(path) + b"\n")
        sys.stdout.flush()


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[str]], title: str = "", is_numeric: bool = True
) -> None:
    """Print a table. If `is_numeric`, right-align all columns but the first.

    On a terminal, the widest columns are wrapped to fit. Rich's `Table` would double the time of a
    command such as `models`.
    """
    from rich.cells import cell_len

    table = [[cell.translate(_CONTROL_ESCAPES) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip_longest(*table, fillvalue="")]
    max_width = shutil.get_terminal_size().columns if sys.stdout.isatty() else math.inf
    while (total_width := sum(widths) + 2 * (len(widths) - 1)) > max_width and max(widths) > 1:
        widths[widths.index(max(widths))] -= 1

    def format_row(row: list[str]) -> Iterator[str]:
        cells = (
            textwrap.wrap(cell, width) if cell_len(cell) > width else [cell]
            for cell, width in zip(row, widths, strict=False)
        )
        for texts in zip_longest(*cells, fillvalue=""):
            line = ""
            for index, text in enumerate(texts):
                padding = " " * (widths[index] - cell_len(text))
                line += f"{padding}{text}  " if index and is_numeric else f"{text}{padding}  "
            yield line.rstrip()

    if title:
        typer.secho(title.translate(_CONTROL_ESCAPES), bold=True)
    typer.secho("\n".join(format_row(table[0])), bold=True)
    rule = ("─" if sys.stdout.encoding.startswith("utf") else "-") * total_width
    print(rule, *chain.from_iterable(map(format_row, table[1:])), sep="\n", flush=True)
