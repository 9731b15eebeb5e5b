"""`uavcv watch`."""

from itertools import chain
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from uavcv.commands.shared import console
from uavcv.commands.shared import options as opt

app = opt.create_app()


@app.command(
    epilog=opt.format_examples(
        "uavcv watch flown --once --done spool | uavcv detect - -m model.onnx |"
        " uavcv locate -o spool/"
    )
)
def watch(
    directory: Annotated[
        Path, Argument(metavar="DIRECTORY", help="Directory to watch, recursively.")
    ],
    done: Annotated[
        Path | None,
        Option(
            metavar="OBJECTS", help="Skip images that have a result in this directory or stream."
        ),
    ] = None,
    once: Annotated[bool, Option("--once", help="Print the existing images and exit.")] = False,
    settle: Annotated[
        float,
        Option(
            min=0,
            metavar="SECONDS",
            help="Time that an image without an end marker must remain unchanged.",
        ),
    ] = 2,
) -> None:
    """Watch a directory, and print each image's path once it is completely written.

    Existing images are printed first, so that none is missed after a crash. An image that is
    rewritten is printed again.
    """
    from uavcv.imagery.files import is_image
    from uavcv.mission.watcher import DirectoryWatcher, find_completed_images, validate_image

    watcher = DirectoryWatcher(
        directory, is_image, validate_image, settle, find_completed_images(done) if done else {}
    )
    for name in watcher.iter_existing() if once else chain.from_iterable(watcher.watch_batches()):
        console.print_path(Path(name))
    for message in watcher.errors:
        console.report_error(message)
