"""`uavcv gaps`."""

from typing import Annotated

from typer import Option

from uavcv.commands.shared import analysis
from uavcv.commands.shared import options as opt

app = opt.create_app()


@app.command(
    epilog=opt.format_examples(
        "uavcv detect ortho.tif | uavcv gaps -o gaps.gpkg",
        "uavcv gaps trees.geojsonl --keep | uavcv assess --zones plots.geojson -o stocking.csv",
    )
)
def gaps(
    objects: opt.ObjectSource = "-",
    output: opt.ObjectFile = "-",
    keep: Annotated[bool, Option("--keep", help="Write the input objects too.")] = False,
    *,
    reader: opt.Reader,
) -> None:
    """Find the missing plants in rows and in square or triangular grids.

    Spacing and direction are estimated from the objects, and may differ between blocks. Each
    missing plant becomes an object labeled gap. Headlands, roads and clearings are not gaps.
    Objects without a location are searched image by image, in pixels.
    """
    from uavcv.analysis.gaps import find_gaps
    from uavcv.commands.shared import streams

    inventory = analysis.read_inventory(objects, reader, output)
    streams.write_samples(find_gaps(inventory, keep), output)
