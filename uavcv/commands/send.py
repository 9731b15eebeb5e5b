"""`uavcv send`."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from uavcv.commands.shared import console
from uavcv.commands.shared import options as opt
from uavcv.core.errors import UavcvError, describe_error, require_extra

app = opt.create_app()


@app.command(epilog=opt.format_examples("uavcv send flown base/inbox --previews 320"))
def send(
    spool: Annotated[
        Path, Argument(metavar="SPOOL", help="Directory to mirror. It is not modified.")
    ],
    destination: Annotated[
        str,
        Argument(
            metavar="DEST",
            help="A directory, sftp://USER@HOST/PATH, s3://BUCKET/PATH or another fsspec URL.",
        ),
    ],
    follow: Annotated[
        bool,
        Option(
            "--follow", help="Keep sending as files arrive, and retry while the connection is down."
        ),
    ] = False,
    previews: Annotated[
        int | None,
        Option(
            min=16,
            max=8192,
            metavar="PX",
            help="Send JPEGs of this size to previews/ before the originals.",
        ),
    ] = None,
    identity: Annotated[
        Path | None,
        Option(
            exists=True,
            metavar="FILE",
            help="SSH private key. [default: the agent's keys, or those in ~/.ssh]",
        ),
    ] = None,
    known_hosts: Annotated[
        Path | None,
        Option(exists=True, metavar="FILE", help="SSH host keys. [default: ~/.ssh/known_hosts]"),
    ] = None,
    force: Annotated[
        bool, Option("--force", help="Overwrite a different file of the same name in DEST.")
    ] = False,
) -> None:
    """Mirror a directory byte for byte: results first, and original images last.

    A file gets its final name at the destination only after it is read back and verified.
    Interrupted transfers resume. Nothing is deleted at either end: if DEST has a different file of
    the same name, the new one goes to DEST/version-2/, then version-3/, and so on.
    """
    require_extra("field", ("fsspec", "paramiko"), "send")
    from uavcv.mission.spool import Spool
    from uavcv.mission.transport import Destination, redact_url

    if redact_url(destination) != destination:
        console.log_message("other users of this machine can see a password in DEST; use a key")
    connect = partial(Destination, destination, identity, known_hosts)
    mirror = Spool(spool, destination, connect, console.report_error, previews, force)
    try:
        for name in mirror.sync_forever(console.log_message) if follow else mirror.sync_once():
            console.print_path(f"{redact_url(destination).rstrip('/')}/{name}")
    except UavcvError, BrokenPipeError:
        raise
    except Exception as error:  # Each transport raises its own exception types.
        raise UavcvError(
            f"{redact_url(destination)}: {describe_error(error)}; run it again, or pass --follow"
        ) from error
    for path in mirror.list_unsent():
        console.report_error(f"{path}: is still being written; run it again, or pass --follow")
