"""Manual pages, generated from the same declarations as `--help`.

Run `python -m uavcv.manual man` to write them.
"""

import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from uavcv import __version__
from uavcv.cli import build_root_command


def iter_contexts(command: Any = None, parent: Any = None, name: str = "uavcv") -> Iterator[Any]:
    """Yield a context for every command, each group before its subcommands."""
    command = command or build_root_command()
    yield (context := command.context_class(command, parent, name, **command.context_settings))
    for subcommand in command.list_commands(context) if hasattr(command, "list_commands") else ():
        yield from iter_contexts(command.get_command(context, subcommand), context, subcommand)


def get_example_lines(context: Any) -> list[str]:
    return [line.strip() for line in context.command.epilog.splitlines()[2:]]


def render_pages() -> dict[str, str]:
    """Return the roff source of each page, keyed by file name."""
    contexts = list(iter_contexts())
    return {f"{_get_page_name(context)}.1": _render_page(context, contexts) for context in contexts}


def _get_page_name(context: Any) -> str:
    return context.command_path.replace(" ", "-")


def _get_paragraphs(context: Any) -> list[str]:
    return [" ".join(part.split()) for part in inspect.cleandoc(context.command.help).split("\n\n")]


def _escape_roff(text: str) -> str:
    text = text.replace("\\", r"\e").replace("-", r"\-").replace("'", r"\(aq")
    return rf"\&{text}" if text.startswith(".") else text


def _render_page(context: Any, contexts: list[Any]) -> str:
    command = context.command
    summary, *details = _get_paragraphs(context)
    lines = [
        f'.TH {_get_page_name(context).upper()} 1 "" "uavcv {__version__}" "uavcv manual"',
        ".SH NAME",
    ]
    lines.append(
        _escape_roff(f"{_get_page_name(context)} - {summary[0].lower()}{summary[1:].rstrip('.')}")
    )
    lines += [".SH SYNOPSIS", f".B {context.command_path}"]
    lines += [_escape_roff(" ".join(command.collect_usage_pieces(context))), ".SH DESCRIPTION"]
    lines += [line for text in (summary, *details) for line in (".PP", _escape_roff(text))]
    subcommands = [other for other in contexts if other.parent is context]
    sections = {
        "COMMANDS": [
            (subcommand.info_name, _get_paragraphs(subcommand)[0]) for subcommand in subcommands
        ],
        "OPTIONS": [
            parameter.get_help_record(context) for parameter in command.get_params(context)
        ],
    }
    for title, entries in sections.items():
        lines += [f".SH {title}"] if entries else []
        for term, text in entries:
            lines += [".TP", rf"\fB{_escape_roff(term)}\fR", _escape_roff(text)]
    lines += [
        ".SH EXAMPLES",
        ".nf",
        *map(_escape_roff, get_example_lines(context)),
        ".fi",
        ".SH SEE ALSO",
    ]
    related = subcommands or [contexts[0]]
    lines.append(", ".join(rf"\fB{_escape_roff(_get_page_name(other))}\fR(1)" for other in related))
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    for file_name, page in render_pages().items():
        Path(sys.argv[1], file_name).write_text(page)
