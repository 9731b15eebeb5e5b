"""The `uavcv` command: a lazy command table, and the translation of errors to exit statuses."""

import os
import signal
import sys
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperArgument

from uavcv import __version__
from uavcv.commands.shared import console
from uavcv.commands.shared.options import CommandGroup, build_command, create_app, format_examples
from uavcv.core.errors import UavcvError, describe_error
from uavcv.core.runtime import configure_process

COMMAND_GROUPS = {
    "Prepare imagery": ("info", "fetch", "colorspace", "enhance"),
    "Prepare datasets": ("convert", "tile", "split", "clean", "augment", "stats"),
    "Train models": ("features", "train", "lct", "models", "export"),
    "Detect and classify": ("detect", "segment", "classify", "track", "fuse", "filter"),
    "Measure": ("index", "measure", "diff", "gaps"),
    "Map and report": ("locate", "dedupe", "mosaic", "assess", "draw", "report"),
    "Evaluate": ("eval", "compare"),
    "Work in the field": ("plan", "watch", "send", "alert"),
    "Set up": ("completion",),
}
COMMANDS = tuple(name for names in COMMAND_GROUPS.values() for name in names)


class LazyCommandGroup(CommandGroup):
    """Imports a command's module only when it is needed."""

    def list_commands(self, ctx: Any) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in COMMANDS:
            self.commands = dict.fromkeys(COMMANDS, self)  # For "did you mean".
            return None
        command = build_command(_import_app(cmd_name))
        _hide_argument_types(command)
        return command

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        name_width = max(map(len, COMMANDS))
        for title, names in COMMAND_GROUPS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(name_width), _get_summary(name)) for name in names])


def _import_app(name: str) -> Any:
    return import_module(f"uavcv.commands.{name}").app


def _get_summary(name: str) -> str:
    """Return the first paragraph of a command's help, without the cost of building its parser."""
    command_app = _import_app(name)
    function = (command_app.registered_callback or command_app.registered_commands[0]).callback
    return " ".join(function.__doc__.partition("\n\n")[0].split())


def _hide_argument_types(command: Any) -> None:
    """Keep Python types such as `<list[str]>` out of the help of positional arguments."""
    for parameter in command.params:
        if isinstance(parameter, TyperArgument):
            setattr(parameter, "display_type_rich", lambda ctx: "")  # noqa: B010
    for subcommand in getattr(command, "commands", {}).values():
        _hide_argument_types(subcommand)


app = create_app(cls=LazyCommandGroup, name="uavcv", no_args_is_help=True)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"uavcv {__version__}")
        raise typer.Exit


@app.callback(
    epilog=format_examples(
        "uavcv detect ortho.tif -o trees.geojson",
        "uavcv detect ortho.tif | uavcv filter --min-area 4m2 | uavcv draw -o large.png",
    )
)
def uavcv(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
    quiet: console.Quiet = False,
    debug: console.Debug = False,
) -> None:
    """Turn drone images into mapped, counted and scored objects.

    Images are passed as paths and objects as lines of GeoJSON, so commands combine in pipes.

    Exit status: 0 success, 1 failure, 2 usage error, 3 a quality gate was missed.
    """


def build_root_command() -> Any:
    return typer.main.get_command(app)


def run(arguments: list[str] | None = None) -> int:
    """Run a command line and return its exit status.

    Without `arguments`, typer reads `sys.argv` and, on Windows, expands the wildcards in it.
    """
    if "_UAVCV_COMPLETE" in os.environ:
        import_module("typer.completion").completion_init()
    console.reset_state()
    try:
        status = build_root_command().main(arguments, "uavcv", standalone_mode=False)
        sys.stdout.flush()
    except typer.TyperException as error:
        if type(error).__name__ == "NoArgsIsHelpError":
            print(error.format_message(), file=sys.stderr)
        else:
            message = error.format_message().replace("Value error, ", "")  # Added by pydantic.
            console.report_error(f"{message.rstrip('.')}; see --help")
        return error.exit_code
    except BrokenPipeError:
        raise
    except Exception as error:
        if console.state.debug:
            raise
        if isinstance(error, UavcvError):
            console.report_error(str(error))
            return error.exit_status
        if isinstance(error, OSError):
            console.report_error(
                f"{error.filename or 'stdout: cannot be written'}: {describe_error(error)}"
            )
        elif isinstance(error, MemoryError):
            console.report_error("not enough memory; try -j 1, or fewer inputs at a time")
        else:
            console.report_error(
                f"unexpected {type(error).__name__}: {describe_error(error)};"
                " --debug shows the traceback"
            )
        return 1
    return status or int(console.state.failed)


def main() -> None:
    configure_process()
    # Unwinding removes half-written files.
    signal.signal(signal.SIGTERM, lambda signal_number, frame: sys.exit(128 + signal_number))
    console.ensure_standard_streams()
    if "--debug" not in sys.argv and "PYTHONPROFILEIMPORTTIME" not in os.environ:
        console.suppress_native_stderr()
    try:
        status = run()
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:
        status = 141
    except SystemExit as exit_request:  # Typer raises this for a closed pipe too.
        status = (
            141
            if isinstance(exit_request.__context__, BrokenPipeError)
            else int(exit_request.code or 0)
        )
    console.exit_process(status)
