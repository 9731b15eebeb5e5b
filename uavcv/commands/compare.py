"""`uavcv compare`."""

import json
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from uavcv.commands.shared import console, parsers
from uavcv.commands.shared import options as opt
from uavcv.core.errors import UavcvError, wrap_read_errors

app = opt.create_app()
_FORMAT_BY_SUFFIX = {".md": "markdown", ".csv": "csv", ".tex": "latex", ".json": "json"}


class TableFormat(StrEnum):
    markdown = "markdown"
    md = "md"
    csv = "csv"
    latex = "latex"


@app.command(
    epilog=opt.format_examples(
        "uavcv eval trees.geojsonl --truth ortho.xml --tag model=a --tag fold=1 -o a-1.json",
        "uavcv compare a-1.json --rows model --over fold",
        "uavcv compare a-1.json --rows class --cols model --metric f1,recall -o table.tex",
    )
)
def compare(
    results: Annotated[
        list[str],
        Argument(
            metavar="RESULTS...",
            help="Files from eval --json, directories of them, or - for stdin.",
        ),
    ],
    rows: Annotated[
        str, Option(metavar="TAGS", help="Tags whose values form the rows; class is also a tag.")
    ] = "",
    cols: Annotated[str, Option(metavar="TAGS", help="Tags whose values form the columns.")] = "",
    over: Annotated[str, Option(metavar="TAGS", help="Tags to average over, such as fold.")] = "",
    baseline: Annotated[
        list[str] | None,
        Option(metavar="TAG=VALUE", help="Report gains over the results with this tag value."),
    ] = None,
    relative: Annotated[
        bool, Option("--relative", help="Report gains relative to the baseline.")
    ] = False,
    interval: Annotated[
        bool, Option("--interval", help="Add each gain's 95% interval, paired by --over.")
    ] = False,
    allow_missing: Annotated[
        bool, Option("--allow-missing", help="Average even if a row lacks a value of --over.")
    ] = False,
    metric: Annotated[
        list[str] | None,
        Option(metavar="KEYS", help="Metrics to show, such as f1,map50. [default: f1 with --cols]"),
    ] = None,
    table_format: Annotated[
        TableFormat | None, Option("--format", help="Table format for stdout.")
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="Output file: .md, .csv, .tex or .json."),
    ] = None,
    as_json: opt.AsJson = False,
) -> None:
    """Tabulate multiple eval results.

    Each cell has the mean, the standard deviation in parentheses, and the gain. Tags and keys are
    comma-separated. Any other tag that distinguishes results is added to the rows.
    """
    from uavcv.core.output import check_distinct_files, check_format, write_atomically
    from uavcv.metrics import comparison
    from uavcv.render import tables

    format_name = (
        "json"
        if as_json
        else table_format and _FORMAT_BY_SUFFIX.get(f".{table_format}", table_format.value)
    )
    format_name = (
        _FORMAT_BY_SUFFIX[check_format(output, tuple(_FORMAT_BY_SUFFIX))] if output else format_name
    )
    loaded_results: list[comparison.EvalResult] = []
    for name in _list_result_files(results, output):
        if output:
            check_distinct_files(output, Path(name))
        with wrap_read_errors(name, "a result"):
            data = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
        loaded_results += comparison.read_results(data, "stdin" if name == "-" else name)
    row_tags, column_tags, averaged_tags, keys = (
        tuple(filter(None, map(str.strip, text.split(","))))
        for text in (rows, cols, over, ",".join(metric or ()))
    )
    table = comparison.compare_results(
        loaded_results,
        row_tags,
        column_tags,
        averaged_tags,
        parsers.parse_pairs("--baseline", baseline),
        keys,
        relative,
        allow_missing,
        interval,
    )
    if not format_name:
        header, *cells = tables.build_grid(table)
        console.print_table(header, cells)
        return
    text = (
        json.dumps(table.to_records()) + "\n"
        if format_name == "json"
        else tables.FORMATTERS[format_name](table)
    )
    if output:
        with write_atomically(output) as temporary_path:
            temporary_path.write_bytes(text.encode())
    else:
        sys.stdout.write(text)


def _list_result_files(arguments: list[str], output: Path | None) -> list[str]:
    """Expand directories into result files, and drop duplicate paths."""
    from uavcv.imagery.files import walk_files

    names: dict[Path, str] = {}
    for argument in arguments:
        file_names = [argument]
        if Path(argument).is_dir():
            paths = walk_files(Path(argument), output)
            file_names = [str(path) for path in paths if path.suffix.lower() in (".json", ".jsonl")]
        if not file_names:
            raise UavcvError(f"{argument}: contains no .json results")
        for name in file_names:
            names.setdefault(Path(name).resolve(), name)
    return list(names.values())
