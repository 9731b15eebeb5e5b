"""Files written by version 0.3.0 open with the same values, and its interface is still there.

`stored/README.md` describes the samples. They are never regenerated.
"""

import hashlib
import json
import os
import shutil
import sqlite3
from ast import literal_eval
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.conftest import ROOT
from tests.support import interface
from tests.support.scenes import read_tree
from uavcv.classify.features import FeatureSet
from uavcv.core.output_directory import OutputDirectory
from uavcv.imagery.metadata import ImageMetadata

SAMPLES = ROOT / "tests/stored/version-1"


def read_json(path):
    return json.loads(Path(path).read_text())


def read_json_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def assert_contains(actual, expected, path="value"):
    """Assert that `actual` has every key and value of `expected`. Additional keys are allowed."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{path}.{key} is missing"
            assert_contains(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), path
        for index, value in enumerate(expected):
            assert_contains(actual[index], value, f"{path}[{index}]")
    else:
        assert np.array_equal(actual, expected), path


@pytest.fixture
def samples():
    """Copy the samples into the working directory."""
    shutil.copytree(SAMPLES, ".", dirs_exist_ok=True)


pytestmark = pytest.mark.usefixtures("samples")


def test_object_stream_keeps_every_field(uavcv):
    assert_contains(uavcv("filter objects.geojsonl").features, read_json_lines("objects.geojsonl"))
    failure = uavcv("filter failed.geojsonl", status=1)
    assert_contains(failure.features, read_json_lines("failed.geojsonl"))


def test_geojson_keeps_every_field(uavcv):
    uavcv("filter objects.geojson -o copy.geojson")
    assert_contains(read_json("copy.geojson"), read_json("objects.geojson"))


def test_geojson_dataset_keeps_classes_splits_and_images(uavcv):
    uavcv("convert dataset.geojson -o copy.geojson")
    assert_contains(read_json("copy.geojson"), read_json("dataset.geojson"))


def test_image_note_keeps_every_field(uavcv):
    note = ImageMetadata.from_text(Path("note.json").read_text())
    assert json.loads(note.to_text()) == read_json("note.json")
    assert uavcv("info enhanced.png --json").json["steps"] == ["wb"]


def test_manifest_keeps_every_entry():
    for directory in ("results", "tiles"):
        OutputDirectory(Path(directory)).write_manifest()
        manifest = f"{directory}/.uavcv.json"
        assert_contains(read_json(manifest)["files"], read_json(SAMPLES / manifest)["files"])


def test_manifest_still_identifies_outputs(uavcv, run_detect):
    """Without `--force`, only files that the manifest lists may be replaced or removed."""
    run_detect("ortho.tif --conf 0.5 -o results/")
    assert read_json_lines("results/ortho.geojsonl")[-1]["properties"]["cutoff"] == 0.5
    uavcv("tile ortho.tif --size 64 -o tiles/")
    assert len(list(Path("tiles").glob("*.tif"))) == 1


def test_model_card_keeps_every_field(uavcv):
    """No field of this card has its default value, so a field that is not read differs."""
    metadata = {entry.key: entry.value for entry in onnx.load("card.onnx").metadata_props}
    card = uavcv("models card.onnx --json").json["card"]
    assert_contains(card, json.loads(metadata["uavcv"]))


@pytest.mark.parametrize("name", ["stock", "packed"])
def test_checkpoint_keeps_weights_card_and_predictions(uavcv, name):
    import torch

    from uavcv.nn import checkpoints

    network, card = checkpoints.load_checkpoint(Path(f"{name}.pt"))
    stored = torch.load(f"{name}.pt", weights_only=False)
    assert_contains(json.loads(card.to_json()), json.loads(stored["uavcv"]))
    assert_contains(network.state_dict(), stored.get("state") or stored["model"].state_dict())
    (actual,) = uavcv(f"detect yolo/images/val/0.png -m {name}.pt --precision f32").objects
    expected = read_json_lines(f"{name}.geojsonl")[0]["properties"]
    assert actual["box"] == pytest.approx(expected["box"], abs=0.02)
    assert actual["score"] == pytest.approx(expected["score"], abs=1e-4)


def test_unfinished_run_keeps_every_field():
    import torch

    from uavcv.training.resume import TrainState

    state = TrainState.from_resume_file(Path("run.resume"), None, {})
    state.save(Path("copy.resume"), state.step_state)
    actual, expected = (torch.load(f"{name}.resume") for name in ("copy", "run"))
    assert_contains(json.loads(actual.pop("uavcv")), json.loads(expected.pop("uavcv")))
    assert_contains(actual, expected)


def test_unfinished_run_resumes(uavcv):
    import torch

    expected = [row["loss"] for row in torch.load("run.resume")["progress"]["curves"]]
    uavcv("train detector yolo --resume -o run.onnx")
    losses = np.genfromtxt("run.curves.csv", delimiter=",", names=True)["loss"]
    assert len(losses) == 6 and losses[:4] == pytest.approx(expected, rel=1e-3)
    assert uavcv("models run.onnx --json").json["card"]["threshold"] == 0.3


def test_features_keep_every_field():
    FeatureSet.load(Path("features.npz")).save(Path("copy.npz"))
    with np.load("copy.npz") as copy, np.load("features.npz") as stored:
        actual, expected = dict(copy), dict(stored)
    expected_metadata = json.loads(expected.pop("facts").tobytes())
    expected_metadata["backbone"]["name"] = str(Path("backbone").resolve())
    assert_contains(json.loads(actual["facts"].tobytes()), expected_metadata)
    assert_contains(actual, expected)


def copy_database(version, name):
    shutil.copy(SAMPLES.with_name(f"version-{version}") / name, name)
    with closing(sqlite3.connect(name)) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (version,)


@pytest.mark.parametrize(("version", "remote_directory"), [(1, "inbox"), (2, "inbox/version-2")])
def test_send_database_still_lists_delivered_files(uavcv, version, remote_directory):
    """The remote copy differs only in content, which `send` reads unless the database lists it."""
    copy_database(version, "send.sqlite")
    with closing(sqlite3.connect("send.sqlite")) as database:
        ((name, local_signature, remote_signature),) = database.execute("SELECT * FROM sent")
    size, local_mtime_ns = literal_eval(local_signature)
    local, remote = Path("spool", name.decode()), Path(remote_directory, name.decode())
    for path, content in ((local, b"a"), (remote, b"b")):
        path.parent.mkdir(parents=True)
        path.write_bytes(content * size)
    os.utime(local, ns=(local_mtime_ns,) * 2)
    os.utime(remote, (float(literal_eval(remote_signature)[1]),) * 2)
    key = hashlib.sha256(f"{local.parent.resolve()} {Path('inbox').resolve()}".encode())
    Path("cache/uavcv/sent").mkdir(parents=True)
    shutil.copy("send.sqlite", f"cache/uavcv/sent/{key.hexdigest()[:32]}.sqlite")
    assert uavcv("send spool inbox", XDG_CACHE_HOME=str(Path("cache").resolve())).stdout == ""
    assert list(read_tree("inbox").values()) == [b"b" * size]


@pytest.mark.parametrize(("version", "pending_count"), [(1, 0), (2, 1)])
def test_alert_database_keeps_known_objects_and_queued_messages(
    uavcv, smtp, version, pending_count
):
    copy_database(version, "rules.sent")
    views_query = "SELECT rule, image, box, object, label, longitude, latitude, time FROM views"
    with closing(sqlite3.connect("rules.sent")) as database:
        views = database.execute(views_query).fetchall()
        messages = database.execute("SELECT title, body, crop FROM outbox").fetchall()
        if pending_count:
            messages += database.execute("SELECT title, body, crop FROM pending").fetchall()
    result = uavcv("alert objects.geojsonl --rules rules.toml", MAIL=smtp.get_url("duty"))
    assert len(result.objects) == pending_count
    assert len(smtp.messages) == len(messages) == 2
    for mail, (title, body, crop) in zip(smtp.messages, messages, strict=True):
        text, attachment = (part.get_payload(decode=True) for part in mail.get_payload())
        assert (mail["Subject"], attachment) == (title, crop)
        assert text.decode().splitlines() == body.splitlines()
    with closing(sqlite3.connect("rules.sent")) as database:
        assert database.execute(views_query).fetchall() == views


def test_commands_keep_their_flags():
    flags_by_command = interface.list_flags()
    for command, expected in read_json("flags.json").items():
        assert set(expected) <= set(flags_by_command[command]), command


def test_reports_keep_their_json_keys(uavcv):
    shutil.copy(SAMPLES.with_suffix(".lct"), ".")
    interface.save_json_inputs(uavcv)
    for line, expected in read_json("json-keys.json").items():
        assert set(expected) <= interface.list_key_paths(uavcv(f"{line} --json").features), line


@pytest.mark.parametrize(("variant", "expected"), read_json(SAMPLES / "state-dicts.json").items())
def test_architecture_keeps_its_state_dict_keys(variant, expected):
    assert interface.hash_state_dict(variant) == expected
