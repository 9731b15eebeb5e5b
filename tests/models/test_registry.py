"""The bundled models, by name: in `detect`, `models`, `export` and `train`."""

import re
from pathlib import Path

import numpy as np
import pytest

from tests.conftest import ROOT
from tests.support.scenes import make_terrain, save_photo
from uavcv.models.registry import BUNDLED_MODELS


def test_models_lists_a_bundled_model(uavcv):
    row = uavcv("models tree-crowns --json").json
    assert (row["card"]["modality"], row["card"]["gsd_m"]) == ("rgb", 0.1)
    table = uavcv("models tree-crowns").stdout
    assert all(text in table for text in ("0.1 m", "AGPL", row["scores"]))


@pytest.mark.parametrize("model", BUNDLED_MODELS.values(), ids=BUNDLED_MODELS)
def test_bundled_file_is_small_and_its_scores_are_documented(model):
    content = model.path.read_bytes()
    assert len(content) <= 12_000_000
    assert not re.search(rb"/(home|root|tmp|work|opt|Users)/", content)
    page = (ROOT / f"docs/{model.name}.md").read_text()
    assert all(score in page for score in re.findall(r"0\.\d\d", model.scores))


def test_unknown_model_name_lists_the_known_names(uavcv):
    save_photo("a.png", make_terrain(64, 64))
    assert uavcv("detect a.png -m thermal", status=1).has_message("thermal:", *BUNDLED_MODELS)


def test_tree_model_rejects_a_grayscale_image(uavcv):
    save_photo("gray.png", make_terrain(96, 64)[..., 0])
    Path("tree-crowns").mkdir()  # A directory that is not an export does not hide the name.
    assert uavcv("detect gray.png -m tree-crowns", status=1).has_message("gray.png", "expects RGB")


def test_export_takes_a_name(uavcv):
    uavcv("export tree-crowns -o copy.onnx")
    assert uavcv("models copy.onnx --json").json["card"]["classes"] == ["tree"]


@pytest.mark.parametrize("name", BUNDLED_MODELS)
def test_restored_network_matches_the_onnx_file(name):
    import onnxruntime
    import torch

    from uavcv.nn.onnx_export import InferenceModule
    from uavcv.training.onnx_weights import load_network

    path = BUNDLED_MODELS[name].path
    batch = (make_terrain(96, 64) / 255).transpose(2, 0, 1)[None].astype("float32")
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (expected,) = session.run(None, {"images": batch})
    with torch.no_grad():
        actual = InferenceModule(*load_network(path))(torch.from_numpy(batch)).numpy()
    assert actual == pytest.approx(expected, rel=1e-3, abs=1e-3)


def test_training_starts_from_a_bundled_model(uavcv):
    save_photo("dataset/images/a.png", make_terrain(128, 128))
    Path("dataset/labels").mkdir()
    Path("dataset/labels/a.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    uavcv("train detector dataset --weights tree-crowns --epochs 0 -o copy.onnx")
    expected, actual = (
        uavcv(f"detect dataset/images -m {model} --conf 0.01 --iou 0.5 --precision f32").boxes
        for model in ("tree-crowns", "copy.onnx")
    )
    assert expected
    assert np.array(actual) == pytest.approx(np.array(expected), abs=0.1)


def test_thermal_model_takes_thermal_frames_and_rejects_photos(uavcv, shared_directory):
    data = shared_directory / "data"
    records = uavcv(f"detect {data}/camera-singles/dji-thermal -m thermal-people").metadata_records
    assert [record["classes"] for record in records] == [["person", "vehicle", "bicycle"]] * 2
    photo = next(data.glob("aerial-cars-yolo/**/DJI*.jpg"))
    assert uavcv(f"detect {photo} -m thermal-people", status=1).has_message("expects thermal")
