"""`uavcv alert`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from uavcv.commands.shared import console
from uavcv.commands.shared import options as opt
from uavcv.core.errors import UavcvError, require_extra

app = opt.create_app()


@app.command(epilog=opt.format_examples("uavcv alert trees.geojsonl --rules rules.toml --dry-run"))
def alert(
    rules: Annotated[
        Path, Option(metavar="FILE", help="TOML file with one [[rule]] per alert type.")
    ],
    objects: opt.ObjectSource = "-",
    follow: Annotated[
        bool,
        Option("--follow", help="Alert as each image arrives, from a pipe or a watched directory."),
    ] = False,
    wait: Annotated[
        float,
        Option(min=0, metavar="SECONDS", help="Time to wait for an image in a watched directory."),
    ] = 10,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the alerts without sending or recording them.")
    ] = False,
    state: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Database of sent alerts. [default: the rules file with the suffix .sent]",
        ),
    ] = None,
    images: opt.ImageDirectory = None,
) -> None:
    """Rank objects by rules, and notify each rule's recipients.

    New alerts are printed in order of priority. Each object alerts once, also across runs. Failed
    deliveries are retried, in this run and the next. Keep secrets in environment variables, and
    reference them in the rules as ${NAME}.
    """
    require_extra("field", ("apprise",), "alert")
    from uavcv.commands.shared import streams
    from uavcv.core.detections import Feature
    from uavcv.mission.alert_inputs import iter_directory_batches, iter_stream_batches
    from uavcv.mission.alerts import Alerter
    from uavcv.mission.rules import RuleSet

    path = Path(objects)
    image_directory = images or (path if path.is_dir() else None)
    state = state or rules.with_suffix(".sent")
    alerter = Alerter(RuleSet(rules), state, console.report_error, image_directory, dry_run)

    def log_failure(recipient: object) -> None:
        console.log_message(f"{recipient}: delivery failed, and will be retried")

    def print_alerts(features: list[Feature]) -> None:
        streams.write_features(features, "-")
        sys.stdout.flush()

    batches = (
        iter_directory_batches(path, follow, images or path, wait, console.report_error)
        if path.is_dir()
        else iter_stream_batches(streams.open_objects(objects), follow)
    )
    if undelivered_count := alerter.run(batches, follow, print_alerts, log_failure):
        raise UavcvError(
            f"{rules}: {undelivered_count} alerts could not be delivered; the next run retries them"
        )
