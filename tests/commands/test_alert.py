"""Tests of `alert` against an SMTP server and a webhook."""

import http.server
import io
import json
import os
import shutil
import sqlite3
import subprocess
import threading
from contextlib import closing as closing_context
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import shapely
from PIL import ExifTags, Image

from tests.conftest import ROOT
from tests.support.flights import make_located_record, save_shapes
from tests.support.scenes import (
    make_metadata_record,
    make_scene,
    save_photo,
    to_json_lines,
    write_text,
)
from tests.support.servers import HOST, run_in_background, wait_until


def make_sighting(x, y, image, label="person", score=0.9, size=1):
    feature = make_located_record(x, y, size, label, score, image)
    feature["properties"] |= {"error_m": 3, "box": [20 + x, 20 + y, 29 + x, 29 + y]}
    return feature


@pytest.fixture
def alert_command(smtp):
    save_shapes("park.geojson", shapely.box(-9, -9, 60, 60), attributes=[{"name": "Park"}])
    write_text(
        "rules.toml",
        f"""\ufeff
        [[rule]]
        name = "upkeep"
        labels = ["debris"]
        min_area_m2 = 2
        notify = ["{smtp.get_url("crew")}"]

        [[rule]]
        name = "rescue"
        labels = ["Person", "<b>x</b>"]
        min_score = 0.5
        within = "park.geojson"
        max_age = "1h"
        priority = 9
        notify = ["{smtp.get_url("medic")}"]
        """,
    )
    return "alert --rules rules.toml"


def test_alerts_are_ranked_and_routed_to_rule_recipients(uavcv, smtp, alert_command):
    save_photo("a.png", make_scene(99, 99, [[20, 20, 29, 29]]))
    old_pose = {"time": (datetime.now(UTC) - timedelta(hours=2)).isoformat()}
    stream = to_json_lines(
        *(make_sighting(9, 9, "a.png", "debris", 0.99, 2), make_sighting(30, 9, "a.png", "debris")),
        *(
            make_sighting(40, 0, "a.png", "<b>x</b>", 0.6),
            make_sighting(0, 0, "a.png"),
            make_sighting(20, 0, "a.png", score=0.3),
        ),
        *(
            make_sighting(70, 0, "a.png"),
            make_metadata_record("a.png"),
            make_sighting(50, 50, "old.png"),
            make_metadata_record("old.png", pose=old_pose),
        ),
    )
    dry_run = uavcv(f"{alert_command} --dry-run", stream)
    assert not smtp.messages and not Path("rules.sent").exists()
    result = uavcv(alert_command, stream)
    assert result.stdout == dry_run.stdout
    assert [(alert["rank"], alert["rule"], alert["score"]) for alert in result.objects] == [
        (1, "rescue", 0.9),
        (2, "rescue", 0.6),
        (3, "upkeep", 0.99),
    ]
    assert smtp.get_subjects("medic") == [
        "rescue: person (0.90) in Park",
        "rescue: <b>x</b> (0.60) in Park",
    ]
    assert smtp.get_subjects("crew") == ["upkeep: debris (0.99)"]
    assert "mlat=-33.900000&mlon=151.200000" in smtp.messages[0].get_body(["plain"]).get_content()
    assert smtp.messages[1].get_body(["html"]) is None  # Labels must not be rendered as HTML.
    (crop,) = smtp.messages[0].iter_attachments()
    assert Image.open(io.BytesIO(crop.get_content())).getpixel((192, 192))[0] > 200


def test_object_alerts_once_and_neighbor_alerts_separately(uavcv, smtp, alert_command):
    first = to_json_lines(make_sighting(0, 0, "a.png"))
    assert len(uavcv(alert_command, first).objects) == 1
    assert (
        uavcv(alert_command, first).stdout
        == uavcv(f"{alert_command} --dry-run", first).stdout
        == ""
    )
    assert uavcv(alert_command, to_json_lines(make_sighting(2, 2, "b.png"))).stdout == ""
    assert (
        len(
            uavcv(
                alert_command,
                to_json_lines(make_sighting(1, 0, "c.png"), make_sighting(3, 0, "c.png")),
            ).objects
        )
        == 1
    )
    assert len(smtp.messages) == 2


def test_failed_delivery_is_retried_by_next_run(uavcv, smtp, alert_command):
    smtp.is_down = True
    result = uavcv(alert_command, to_json_lines(make_sighting(0, 0, "a.png")), status=1)
    assert "recipient 1 of rule 'rescue'" in result.stderr and "medic" not in result.stderr
    smtp.is_down = False
    uavcv(alert_command)
    uavcv(alert_command)
    assert len(smtp.messages) == 1


def test_webhook_secret_is_read_from_environment_and_redacted(uavcv):
    requests = []

    class WebhookHandler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(
                (self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            )
            self.send_response(200 if requests[1:] else 500)
            self.end_headers()

    server = http.server.HTTPServer((HOST, 0), WebhookHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    write_text(
        "r.toml",
        f'[[rule]]\nname = "all"\nnotify = ["json://{HOST}:{server.server_port}/${{TOKEN}}"]',
    )
    assert uavcv("alert --rules r.toml", status=1).has_message("TOKEN")
    result = uavcv(
        "alert --rules r.toml --debug",
        to_json_lines(make_sighting(0, 0, "a.png")),
        TOKEN="hunter2",
        no_proxy=HOST,
    )
    server.shutdown()
    server.server_close()
    assert [path for path, _ in requests] == ["/hunter2"] * 2 and "openstreetmap" in requests[1][1][
        "message"
    ]
    assert (
        "hunter2" not in result.stdout + result.stderr
        and b"hunter2" not in Path("r.sent").read_bytes()
    )


def test_follow_processes_pipe_and_watched_directory(environment, smtp, alert_command):
    with run_in_background(
        f"uavcv {alert_command} --follow >/dev/null", environment, stdin=subprocess.PIPE, text=True
    ) as alert:
        print(
            to_json_lines(make_sighting(0, 0, "a.png"), make_metadata_record("a.png")),
            file=alert.stdin,
            flush=True,
        )
        wait_until(lambda: smtp.messages)
    write_text(
        "inbox/b.geojsonl",
        to_json_lines(
            make_sighting(30, 0, "b.png"), make_metadata_record("b.png", width=200, height=200)
        ),
    )
    save_photo("inbox/previews/b.png.jpg", make_scene(100, 100, [[25, 10, 30, 15]]))
    with run_in_background(f"uavcv {alert_command} inbox --follow >/dev/null", environment):
        (mail,) = wait_until(
            lambda: [
                mail for mail in smtp.messages if "b.png" in mail.get_body(["plain"]).get_content()
            ]
        )
    (crop,) = mail.iter_attachments()
    assert Image.open(io.BytesIO(crop.get_content())).getpixel((192, 192))[0] > 200


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ('[[rule]]\nname = "a"\nmin_scor = 0.5', "min_scor"),
        ('[[rule]]\nname = "a"\nmax_age = "soon"', "max_age"),
        ('[[rule]]\nname = "a"\nnotify = ["nonsense://hunter2"]', "recipient 1"),
        ("[[rule]\n", "line 1"),
        ("", "rule"),
    ],
)
def test_invalid_rules_error_names_the_cause(uavcv, text, expected_message):
    write_text("r.toml", text)
    result = uavcv("alert --rules r.toml", status=1)
    assert result.has_message(expected_message) and "hunter2" not in result.stderr


@pytest.mark.parametrize(("name", "label"), [("rescue", "person"), ("maintenance", "debris")])
def test_example_rules_match_their_labels(uavcv, name, label):
    shutil.copy(ROOT / f"examples/onboard/{name}.toml", ".")
    save_shapes("area.geojson", shapely.box(-9, -9, 9, 9))
    assert uavcv(
        f"alert --rules {name}.toml --dry-run",
        to_json_lines(make_sighting(0, 0, "a.png", label, size=3)),
    ).objects


ALERT = "alert --rules r.toml"


def write_rule(*settings):
    write_text("r.toml", "\n".join(["[[rule]]", 'name = "all"', *settings]))


def format_sample(feature, capture_time=None):
    pose = {"pose": {"time": capture_time}} if capture_time else {}
    return to_json_lines(feature, make_metadata_record(feature["properties"]["image"], **pose))


def test_alerts_over_limit_are_sent_by_later_runs(uavcv, smtp):
    write_rule("most = 2", f'notify = "{smtp.get_url("medic")}"')
    stream = to_json_lines(
        *(make_sighting(20 * index, 0, "a.png", score=index / 10) for index in range(1, 6))
    )
    results = [uavcv(ALERT, stream, status=1), uavcv(ALERT, status=1), uavcv(ALERT)]
    assert results[0].has_message("3 alerts", "most")
    scores = [[alert["score"] for alert in result.objects] for result in results]
    assert scores == [[0.5, 0.4], [0.3, 0.2], [0.1]] and len(smtp.messages) == 5
    assert uavcv(ALERT, stream).stdout == ""
    write_rule("most = 2")
    assert len(uavcv(f"{ALERT} --follow --state other.sent", stream).objects) == 5


def test_max_age_applies_only_to_times_with_a_utc_offset(uavcv):
    write_rule('max_age = "1h"')
    os.utime(save_photo("untimed.png", make_scene(9, 9, [])), (0, 0))
    result = uavcv(
        ALERT,
        format_sample(make_sighting(0, 0, "naive.png"), "2001-01-01T00:00:00")
        + format_sample(make_sighting(50, 0, "untimed.png"))
        + format_sample(make_sighting(100, 0, "old.png"), "2001-01-01T00:00:00+02:00"),
    )
    assert {alert["image"] for alert in result.objects} == {"naive.png", "untimed.png"}
    assert result.has_message("1 objects", "max_age")


def test_reused_image_name_and_box_alert_again(uavcv):
    write_rule()
    first, moved = make_sighting(0, 0, "a.png"), make_sighting(500, 0, "a.png")
    moved["properties"]["box"] = first["properties"]["box"]
    for stream in (
        format_sample(first, "2020-05-01T10:00:00Z"),
        format_sample(first, "2020-06-01T10:00:00Z"),
        format_sample(first),
        format_sample(moved),
    ):
        assert [len(uavcv(ALERT, stream).objects) for _ in range(2)] == [1, 0]


def test_unset_camera_clock_does_not_extend_forget_after(uavcv):
    write_rule()
    uavcv(ALERT, format_sample(make_sighting(0, 0, "a.png"), "2000-01-01T00:05:00"))
    with closing_context(sqlite3.connect("r.sent")) as database, database:
        database.execute("UPDATE receipts SET time = time - 7 * 86400")
    assert uavcv(ALERT, format_sample(make_sighting(1, 0, "b.png"), "2000-01-01T00:06:00")).objects


def test_uncertain_location_and_unknown_area_match(uavcv, smtp):
    save_shapes("park.geojson", shapely.box(-9, -9, 60, 60), attributes=[{"name": "Park"}])
    write_rule('within = "park.geojson"', "min_area_m2 = 0.5", f'notify = "{smtp.get_url("crew")}"')
    point = make_sighting(0, 0, "a.png", score=0.8)
    point["geometry"] = shapely.geometry.shape(point["geometry"]).centroid.__geo_interface__
    point["properties"].pop("area_m2", None)
    uavcv(
        ALERT, to_json_lines(make_sighting(62, 0, "a.png"), make_sighting(64, 30, "a.png"), point)
    )
    assert smtp.get_subjects("crew") == [
        "all: person (0.90) near Park",
        "all: person (0.80) in Park",
    ]


def test_invalid_sample_does_not_discard_the_others(uavcv):
    write_rule()
    invalid = make_sighting(50, 0, "b.png") | {"geometry": {"type": "Polygon", "coordinates": 3}}
    stream = "".join(
        map(format_sample, [make_sighting(0, 0, "a.png"), invalid, make_sighting(99, 0, "c.png")])
    )
    result = uavcv(ALERT, stream, status=1)
    assert [alert["image"] for alert in result.objects] == ["a.png", "c.png"]


def test_file_that_is_being_written_is_reported(uavcv):
    write_rule()
    write_text("inbox/a.geojsonl", format_sample(make_sighting(0, 0, "a.png")))
    with Path("inbox/a.geojsonl").open("a"):
        assert uavcv(f"{ALERT} inbox", status=1).has_message("a.geojsonl", "still being written")


def test_similar_and_edited_urls_receive_their_alerts(uavcv, smtp):
    def write_recipients(*names):
        host = smtp.get_url("").partition("?")[0]
        urls = [f"{host}?to={name}@example.org&from=uavcv@example.org" for name in names]
        write_rule(f"notify = {json.dumps(urls)}")

    write_recipients("medic", "crew")
    uavcv(ALERT, to_json_lines(make_sighting(0, 0, "a.png")))
    assert [mail["To"] for mail in smtp.messages] == ["medic@example.org", "crew@example.org"]
    with closing_context(sqlite3.connect("r.sent")) as database, database:
        database.execute("INSERT INTO outbox VALUES ('old', 0, 1, 'all: car', 'body', NULL)")
    write_rule()
    assert uavcv(ALERT, status=1).has_message("rule 'all'", "no recipient")
    write_recipients("pilot")
    uavcv(ALERT)
    assert smtp.get_subjects("pilot") == ["all: car"]


def test_crop_comes_from_the_same_flight(uavcv, smtp):
    write_rule(f'notify = "{smtp.get_url("medic")}"')
    save_photo("inbox/a.png", make_scene(99, 99, []))
    save_photo("inbox/version-2/a.png", make_scene(99, 99, [[20, 20, 29, 29]]))
    write_text("inbox/version-2/a.geojsonl", format_sample(make_sighting(0, 0, "a.png")))
    uavcv(f"{ALERT} inbox")
    (crop,) = smtp.messages[0].iter_attachments()
    assert Image.open(io.BytesIO(crop.get_content())).getpixel((192, 192))[0] > 200


def test_large_error_does_not_merge_distant_objects(uavcv):
    write_rule()
    features = [
        make_sighting(0, 0, "a.png"),
        make_sighting(10, 0, "b.png"),
        make_sighting(40, 0, "c.png"),
    ]
    for feature in features:
        feature["properties"]["error_m"] = 100
    assert [alert["image"] for alert in uavcv(ALERT, to_json_lines(*features)).objects] == [
        "a.png",
        "c.png",
    ]


def test_version_1_database_suppresses_only_its_own_sightings(uavcv):
    write_rule()
    feature, capture_time = make_sighting(0, 0, "a.png"), "2020-05-01T10:00:00Z"
    uavcv(ALERT, format_sample(feature, capture_time))
    with closing_context(sqlite3.connect("r.sent")) as database:
        database.execute("UPDATE views SET box = ?", [repr(feature["properties"]["box"])])
        database.executescript("DROP TABLE pending; DROP TABLE receipts; PRAGMA user_version = 1")
    assert not uavcv(ALERT, format_sample(feature, capture_time)).objects
    assert not uavcv(ALERT, format_sample(make_sighting(1, 0, "b.png"), capture_time)).objects
    assert uavcv(ALERT, format_sample(feature, "2020-06-01T10:00:00Z")).objects


def test_crop_is_selected_by_capture_time(uavcv, smtp):
    write_rule(f'notify = "{smtp.get_url("medic")}"')
    for directory, month, boxes in [("inbox", 5, []), ("inbox/version-2", 6, [[20, 20, 29, 29]])]:
        exif = Image.Exif()
        exif[ExifTags.Base.Make] = "DJI"
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = (
            f"2020:0{month}:01 10:00:00"
        )
        save_photo(f"{directory}/a.jpg", make_scene(99, 99, boxes), exif=exif)
    write_text(
        "inbox/june.geojsonl", format_sample(make_sighting(0, 0, "a.jpg"), "2020-06-01T10:00:00")
    )
    uavcv(f"{ALERT} inbox")
    (crop,) = smtp.messages[0].iter_attachments()
    assert Image.open(io.BytesIO(crop.get_content())).getpixel((192, 192))[0] > 200
