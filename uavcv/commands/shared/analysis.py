"""Options and inputs shared by the commands that analyze a survey."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from uavcv.core.errors import UavcvError

if TYPE_CHECKING:
    from uavcv.analysis.inventory import Inventory
    from uavcv.labels.read import LabelReader

GeotiffFile = Annotated[Path, Option("--output", "-o", metavar="FILE", help="Output .tif file.")]
RowGroup = Annotated[
    str | None,
    Option(
        metavar="REGEX",
        help="Give a row to each group of images whose paths give the same match (the first capture"
        " group, if any); 'folder' to each directory; or 'image' to each image.",
    ),
]


def read_inventory(argument: str, reader: LabelReader, output: str) -> Inventory:
    """Read the objects of `argument`, which `output` must not replace."""
    from uavcv.analysis.inventory import Inventory
    from uavcv.commands.shared import streams

    streams.check_output(output, [argument])
    streams.protect_labels(Path(output), reader, argument)
    parts = reader.read_parts(streams.open_objects(argument))
    name = "stdin" if argument == "-" else argument
    inventory = Inventory.from_samples(parts, name, reader.images)
    if (header := inventory.images.get(None)) and header.error:  # The whole input failed.
        raise UavcvError(header.error)
    return inventory
