"""`uavcv completion`."""

from enum import StrEnum
from importlib import import_module
from typing import Annotated

from typer import Argument

from uavcv.commands.shared import options as opt

app = opt.create_app()


class Shell(StrEnum):
    bash = "bash"
    zsh = "zsh"
    fish = "fish"
    powershell = "powershell"


@app.command(
    epilog=opt.format_examples(
        'eval "$(uavcv completion bash)"', "uavcv completion fish > uavcv.fish"
    )
)
def completion(
    shell: Annotated[Shell, Argument(metavar="SHELL", help="bash, zsh, fish or powershell.")],
) -> None:
    """Print the shell completion script.

    Source it from your shell's startup file.
    """
    get_script = import_module("typer.completion").get_completion_script
    print(get_script(prog_name="uavcv", complete_var="_UAVCV_COMPLETE", shell=shell.value))
