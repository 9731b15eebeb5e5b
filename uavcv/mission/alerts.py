"""Alert delivery, once per object. No other module imports Apprise."""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import apprise
import numpy as np
import orjson
from apprise.attachment.memory import AttachMemory

from uavcv.core.detections import Feature
from uavcv.core.errors import UavcvError, describe_error, warn
from uavcv.mission import sightings
from uavcv.mission.alert_inputs import AlertInput, find_image_file
from uavcv.mission.rules import Recipient, RuleMatch, RuleSet
from uavcv.mission.state_db import open_state_db
from uavcv.render.thumbnails import ThumbnailRenderer, encode_jpeg

_SCHEMA = f"""{sightings.SCHEMA};
CREATE TABLE IF NOT EXISTS pending (
    rule TEXT, priority REAL, score REAL, time REAL, feature BLOB, title TEXT, body TEXT,
    crop BLOB);
CREATE TABLE IF NOT EXISTS outbox (
    recipient TEXT, priority REAL, score REAL, title TEXT, body TEXT, crop BLOB)
"""
_CROP_PX = 384
_FAILURES_BEFORE_TEXT_ONLY = 2
_MAX_BACKOFF_S = 300
_RETRY_DELAYS_S = (1, 2)


class Alerter:
    """Queue of alerts: each new match goes to `pending`, then `outbox`, then its recipients."""

    def __init__(
        self,
        rules: RuleSet,
        state_path: Path,
        on_error: Callable[[str], None],
        image_directory: Path | None = None,
        dry_run: bool = False,
    ) -> None:
        self._on_error = on_error
        self._reported_errors: set[str] = set()
        self._classes: set[str] = set()
        self._failure_counts = Counter[str]()
        self._rules = rules
        self._image_directory = image_directory
        self._dry_run = dry_run
        self._recipients = {
            rule.name: rules.resolve_recipients(rule, not dry_run) for rule in rules.rules
        }
        self._recipients_by_key = {
            recipient.key: recipient
            for recipients in self._recipients.values()
            for recipient in recipients
        }
        for recipient in () if dry_run else self._recipients_by_key.values():
            if not apprise.Apprise().add(recipient.url):
                raise UavcvError(f"{recipient.name}: is not a URL that Apprise supports")
        self._state_db = open_state_db(state_path, _SCHEMA, dry_run)
        self._backoffs: dict[str, tuple[float, float]] = {}
        """Backoff delay and next retry time of each recipient whose delivery failed."""
        if not dry_run:
            self._reassign_orphaned_messages()

    def run(
        self,
        batches: Iterable[Iterable[AlertInput]],
        follow: bool,
        on_release: Callable[[list[Feature]], None],
        on_failure: Callable[[Recipient], None],
    ) -> int:
        """Rank and deliver the alerts of each batch. Return the undelivered message count.

        With `follow`, alerts over a rule's limit `most` are also released after the last batch.
        """

        def send_batch() -> tuple[int, int]:
            """Return the numbers of released alerts and of undelivered messages."""
            features = self.release_pending()
            try:
                on_release(features)
            finally:  # A closed or full stdout must not prevent the delivery.
                undelivered_count = self.deliver_outbox(on_failure)
            return len(features), undelivered_count

        released_count = undelivered_count = 0
        for inputs in batches:
            self.record_matches(inputs)
            released_count, undelivered_count = send_batch()
        while follow and released_count:
            released_count, undelivered_count = send_batch()
        self.report_skipped_matches()
        for delay_s in _RETRY_DELAYS_S:
            if undelivered_count:
                time.sleep(delay_s)
                undelivered_count = self.deliver_outbox(on_failure, ignore_backoff=True)
        return undelivered_count

    def record_matches(self, inputs: Iterable[AlertInput]) -> None:
        """Store the new rule matches of `inputs` as pending, even if iterating over them fails."""
        matches: list[tuple[RuleMatch, AlertInput]] = []
        class_count = len(self._classes)
        try:
            for sample, directory in inputs:
                if sample.error:
                    self._on_error(sample.error)
                self._classes.update(sample.metadata.get("classes", ()))
                try:
                    for rule_match in self._rules.iter_matches(sample):
                        matches.append((rule_match, AlertInput(rule_match.sample, directory)))
                except (UavcvError, TypeError, ValueError) as error:
                    self._on_error(f"{sample.image or 'the input'}: {describe_error(error)}")
        finally:
            matches.sort(key=lambda entry: entry[0].sort_key, reverse=True)
            received_at = time.time()
            with self._state_db:  # A sighting and its alert are committed together.
                for rule_match, source in matches:
                    if sightings.record_sighting(self._state_db, rule_match, received_at):
                        self._insert_pending(rule_match, source)
        if len(self._classes) > class_count:
            for message in self._rules.check_labels(self._classes):
                self._report_once(message)

    def _insert_pending(self, rule_match: RuleMatch, source: AlertInput) -> None:
        rule = rule_match.rule
        properties = rule_match.properties | {"rule": rule.name, "priority": rule.priority}
        feature = orjson.dumps(rule_match.feature | {"properties": properties})
        crop = None if self._dry_run else self._encode_crop(rule_match, source)
        self._state_db.execute(
            "INSERT INTO pending VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            (rule.name, *rule_match.sort_key, feature, *_format_message(rule_match), crop),
        )

    def release_pending(self) -> list[Feature]:
        """Move up to `most` alerts of each rule to the outbox. Return them, most urgent first."""
        limits = {rule.name: rule.max_alerts for rule in self._rules.rules}
        features: list[Feature] = []
        query = "SELECT rowid, rule FROM pending ORDER BY priority DESC, score DESC, time DESC, 1"
        with self._state_db:
            for row_id, rule_name in self._state_db.execute(query).fetchall():
                if not limits.get(rule_name):
                    continue
                limits[rule_name] -= 1
                self._state_db.executemany(
                    "INSERT INTO outbox SELECT ?, priority, score, title, body, crop"
                    " FROM pending WHERE rowid = ?",
                    [(recipient.key, row_id) for recipient in self._recipients[rule_name]],
                )
                ((encoded,),) = self._state_db.execute(
                    "DELETE FROM pending WHERE rowid = ? RETURNING feature", [row_id]
                )
                features.append(orjson.loads(encoded))
                features[-1]["properties"]["rank"] = len(features)
        return features

    def report_skipped_matches(self) -> None:
        """Report the alerts that are still pending, and the objects that `max_age` excluded."""
        for name, total in self._rules.expired_counts.items():
            warn(f"rule '{name}': {total} objects are older than max_age, and do not alert")
        for name, total in self._state_db.execute("SELECT rule, count(*) FROM pending GROUP BY 1"):
            if name not in self._recipients:
                self._on_error(f"{total} alerts are pending for rule '{name}'; restore that rule")
            else:
                (warn if self._dry_run else self._on_error)(
                    f"rule '{name}': {total} alerts exceed its limit `most` and stay pending;"
                    " run alert again, or raise `most`"
                )

    def _report_once(self, message: str) -> None:
        if message not in self._reported_errors:
            self._reported_errors.add(message)
            self._on_error(message)

    def _reassign_orphaned_messages(self) -> None:
        """Address the messages for a URL that was edited to their rule's current recipients."""
        query = "SELECT rowid, recipient, title FROM outbox"
        with self._state_db:
            for row_id, key, title in self._state_db.execute(query).fetchall():
                if key in self._recipients_by_key:
                    continue
                # The outbox has the rule's name only as the prefix of the title.
                names = [n for n in self._recipients if title.startswith(" ".join(f"{n}:".split()))]
                if names and (recipients := self._recipients[max(names, key=len)]):
                    self._state_db.executemany(
                        "INSERT INTO outbox SELECT ?, priority, score, title, body, crop"
                        " FROM outbox WHERE rowid = ?",
                        [(recipient.key, row_id) for recipient in recipients],
                    )
                    self._state_db.execute("DELETE FROM outbox WHERE rowid = ?", [row_id])
                else:
                    self._report_once(
                        f"undelivered alerts of rule '{title.partition(':')[0]}' have no recipient;"
                        " restore that rule with a notify URL"
                    )

    def _encode_crop(self, rule_match: RuleMatch, source: AlertInput) -> bytes | None:
        """Return a JPEG crop, or None if neither the image nor its preview has arrived."""
        size = rule_match.sample.size
        if "box" not in rule_match.properties or not self._recipients[rule_match.rule.name]:
            return None
        # An unreadable image or an invalid box must not prevent the alert.
        with suppress(UavcvError, OSError, ValueError):
            if path := find_image_file(source, self._image_directory):
                with (thumbnails := ThumbnailRenderer(path)).image as image:
                    scale = image.width / size[0] if size else 1.0
                    box = np.multiply(rule_match.properties["box"], scale)
                    return encode_jpeg(thumbnails.render_crop(box, _CROP_PX, 0.75))
        return None

    def deliver_outbox(
        self, on_failure: Callable[[Recipient], None], ignore_backoff: bool = False
    ) -> int:
        """Send the outbox, except to recipients in backoff. Return the undelivered count."""
        query = "SELECT rowid, recipient FROM outbox ORDER BY priority DESC, score DESC, rowid"
        undelivered_count = 0
        unavailable_keys = {
            k
            for k, (_, deadline) in self._backoffs.items()
            if time.monotonic() < deadline and not ignore_backoff
        }
        for row_id, key in [] if self._dry_run else self._state_db.execute(query).fetchall():
            if key not in self._recipients_by_key:
                continue  # Reported by _reassign_orphaned_messages.
            if key not in unavailable_keys and self._send_notification(
                self._recipients_by_key[key], row_id
            ):
                self._backoffs.pop(key, None)
            else:
                if key not in unavailable_keys:
                    delay_s = min(_MAX_BACKOFF_S, 2 * self._backoffs.get(key, (0.5, 0))[0])
                    self._backoffs[key] = delay_s, time.monotonic() + delay_s
                    self._failure_counts[key] += 1
                    on_failure(self._recipients_by_key[key])
                unavailable_keys.add(key)
                undelivered_count += 1
        return undelivered_count

    def _send_notification(self, recipient: Recipient, row_id: int) -> bool:
        """Send a message, then delete it. Delivery is at least once: a crash may repeat it."""
        title, body, crop = self._state_db.execute(
            "SELECT title, body, crop FROM outbox WHERE rowid = ?", [row_id]
        ).fetchone()
        attach = crop and AttachMemory(content=crop, name="crop.jpg", mimetype="image/jpeg")
        service = apprise.Apprise(recipient.url)
        attachments = [attach]
        # A service that rejects the attachment would otherwise block its queue permanently.
        if attach and self._failure_counts[recipient.key] >= _FAILURES_BEFORE_TEXT_ONLY:
            attachments.append(None)
        if not any(
            service.notify(body, title, body_format=apprise.NotifyFormat.TEXT, attach=attachment)
            for attachment in attachments
        ):
            return False
        with self._state_db:
            self._state_db.execute("DELETE FROM outbox WHERE rowid = ?", [row_id])
        return True


def _format_message(rule_match: RuleMatch) -> tuple[str, str]:
    """Return the alert's title and body as plain text."""
    properties, lines = rule_match.properties, ["Location: unknown"]
    score = f" ({properties['score']:.2f})" if properties.get("score") is not None else ""
    title = f"{rule_match.rule.name}: {properties['label']}{score} {rule_match.zone}"
    if rule_match.location:
        lon, lat = (f"{coordinate:.6f}" for coordinate in rule_match.location)
        error = f" +/- {properties['error_m']:.0f} m" if properties.get("error_m") else ""
        lines = [
            f"Location: {lat}, {lon}{error}",
            f"Map: https://www.openstreetmap.org/?mlat={lat}&mlon={lon}#map=19/{lat}/{lon}",
        ]
    lines += [f"Area: {properties['area_m2']:,.1f} m2"] if properties.get("area_m2") else []
    if rule_match.capture_time:
        lines.append(f"Captured: {rule_match.capture_time.isoformat(' ', 'seconds')}")
    lines += [f"Image: {properties['image']}"] if "image" in properties else []
    return " ".join(title.split()), "\n".join(" ".join(line.split()) for line in [title, *lines])
