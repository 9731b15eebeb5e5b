"""The public API, called as from a notebook and compared with the command line."""

import csv
import inspect
import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyogrio
import pytest
import shapely

import uavcv as api
from tests.conftest import ROOT
from tests.support.flights import SIZE, CameraPose
from tests.support.scenes import (
    make_class_map,
    make_scene,
    read_tree,
    save_landcover_dataset,
    save_oracle,
    save_photo,
    save_raster,
    save_voc,
    save_yolo,
)

pytestmark = pytest.mark.filterwarnings("ignore::uavcv.UavcvWarning")
BOXES = [[20, 20, 50, 50], [620, 100, 680, 140]]
SCENE = make_scene(900, 200, BOXES)


@pytest.fixture(scope="module")
def detector(oracle):
    return api.load_detector(str(oracle), jobs=2)


@pytest.fixture
def flight():
    """Two overlapping photos of one tree."""
    for index, pose in enumerate([CameraPose(), CameraPose(east=3)]):
        boxes = pose.project_boxes(np.array([[2.0, 3, 0]]), 2)[0].round().astype(int)
        pose.save_photo(f"flight/{index}.jpg", make_scene(*SIZE, boxes))
    return "flight"


def get_features(samples):
    return [feature for sample in samples for feature in sample.__geo_interface__["features"]]


def read_features(path):
    return json.loads(Path(path).read_text())["features"]


def test_import_is_lazy():
    code = "import sys, uavcv; dir(uavcv), uavcv.UavcvError; assert 'numpy' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert not hasattr(api, "load_detectors")


def test_public_names_are_documented():
    page = (ROOT / "docs/python.md").read_text()
    for name in api.__all__:
        assert name in dir(api)
        assert not inspect.getdoc(getattr(api, name)).startswith(f"{name}(")
        assert name in page


def test_documented_code_runs(flight, oracle):
    save_raster("ortho.tif", SCENE)
    save_yolo(Path("dataset"), {"train": 1, "val": 2})
    shutil.copy(oracle, "model.onnx")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    namespace = {}
    exec("".join(blocks), namespace)
    assert namespace["metrics"]["f1"] == 1
    assert all(Path(name).exists() for name in ("trees.gpkg", "overlay.jpg", "val-coco"))


@pytest.mark.parametrize(
    "make_argument",
    [
        lambda: "photos",
        lambda: Path("photos"),
        lambda: ["photos/a.png", Path("photos/nested")],
        lambda: (path for path in sorted(Path("photos").rglob("*.png"))),
        lambda: np.array(["photos/a.png", "photos/nested/b.png"]),
    ],
)
def test_run_accepts_paths_and_directories(detector, make_argument):
    names = [save_photo(name, SCENE) for name in ("photos/a.png", "photos/nested/b.png")]
    samples = list(detector.run(make_argument()))
    assert [sample.image for sample in samples] == names
    assert all(sorted(sample.objects.boxes.tolist()) == BOXES for sample in samples)


@pytest.mark.parametrize("name", ["missing.png", "empty", "-"])
def test_run_yields_an_error_for_an_unreadable_path(detector, name):
    Path("empty").mkdir()
    (sample,) = detector.run(name)
    assert sample.error.startswith(f"{name}: ")


@pytest.mark.parametrize(
    "pixels",
    [
        SCENE,
        SCENE.astype(np.uint16) * 257,
        (SCENE.astype(np.uint16) * 257).astype(">u2"),
        SCENE.astype(np.int64),
        SCENE / 255,
        (SCENE / 255).astype(np.float16),
        SCENE.astype(np.float32),
        np.asfortranarray(SCENE),
        np.dstack([SCENE, np.full(SCENE.shape[:2], 255, np.uint8)]),
    ],
)
def test_predict_accepts_arrays(detector, pixels):
    assert sorted(detector.predict(pixels).boxes.tolist()) == BOXES


def test_predict_skips_nodata_without_changing_the_array(detector):
    is_nodata = np.broadcast_to((np.arange(900) < 100)[:, None], SCENE.shape)
    with_nan = np.where(is_nodata, np.nan, SCENE / 255)
    with_alpha = np.dstack([SCENE, np.where(is_nodata[..., 0], 0, 255).astype(np.uint8)])
    for pixels in (with_nan, with_alpha, np.ma.masked_array(SCENE, is_nodata)):
        assert detector.predict(pixels).boxes.tolist() == BOXES[1:]
    assert np.isnan(with_nan).any()


def test_predict_resamples_and_checks_modality_as_for_a_file():
    model = save_oracle(Path("rgb.onnx"), gsd_m=0.1, modality="rgb")
    detector = api.load_detector(model, gsd=0.05)
    (sample,) = detector.run(save_photo("a.png", SCENE))
    assert detector.predict(SCENE).boxes.tolist() == sample.objects.boxes.tolist() != []
    with pytest.raises(api.UavcvError, match="grayscale"):
        detector.predict(SCENE[..., 0])
    with pytest.warns(api.UavcvWarning, match="no ground resolution"):
        api.load_detector(model).predict(SCENE)


def test_predict_gray_equals_run(detector):
    (sample,) = detector.run(save_photo("gray.png", SCENE[..., 0]))
    assert detector.predict(SCENE[..., 0]).boxes.tolist() == sample.objects.boxes.tolist()


@pytest.mark.parametrize(
    ("pixels", "expected"),
    [
        (SCENE.transpose(2, 0, 1), "transpose"),
        (SCENE[None], r"shape \(1, 200, 900, 3\)"),
        (SCENE[..., :2], "1, 3 or 4 channels"),
        (SCENE[:0], "non-empty"),
        (SCENE.ravel(), "shape"),
        (SCENE > 0, "dtype bool"),
        ("a.png", "dtype"),
    ],
)
def test_predict_rejects_invalid_arrays(detector, pixels, expected):
    with pytest.raises(api.UavcvError, match=expected):
        detector.predict(pixels)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda: api.load_detector(conf=40), "conf: .* got 40"),
        (lambda: api.load_detector(tile=64.5), "tile: expected an integer"),
        (lambda: api.load_detector(gsd=0), "gsd"),
        (lambda: api.load_detector(device="gpu"), "device"),
        (lambda: api.load_detector("missing.onnx"), "missing.onnx"),
        (lambda: api.open_image("a.png", bands=(0, 1, 2)), "bands"),
        (lambda: api.load_dataset(".", format="pascal"), "format"),
        (lambda: api.load_dataset("missing"), "missing"),
        (lambda: api.geolocate_detections([], height=-1), "height"),
        (lambda: api.geolocate_detections([], yaw="north"), "yaw"),
        (lambda: api.deduplicate_detections("trees.gpkg"), "load_dataset"),
        (lambda: api.save_detections([], "trees.txt"), "must end in"),
        (lambda: api.evaluate_predictions([], [], task="box"), "task"),
        (lambda: api.draw_detections([], "a.png"), "one Sample"),
    ],
)
def test_invalid_arguments(call, expected):
    with pytest.raises(api.UavcvError, match=expected):
        call()


@pytest.mark.parametrize("name", ["a.geojsonl", "a.geojson", "a.csv", "streams/"])
def test_saved_detections_equal_the_command(detector, run_detect, uavcv, name):
    paths = [save_raster("ortho.tif", SCENE), save_photo("a.png", SCENE)]
    uavcv(f"filter -o expected/{name}", run_detect("ortho.tif a.png").stdout)
    api.save_detections(detector.run(paths), f"actual/{name}")
    assert read_tree("actual") == read_tree("expected") != {}


def test_geo_interface_equals_the_command(detector, run_detect):
    run_detect(f"{save_raster('ortho.tif', SCENE)} -o a.geojson")
    features = get_features(detector.run("ortho.tif"))
    assert features == read_features("a.geojson")
    assert all(shapely.geometry.shape(feature["geometry"]).is_valid for feature in features)


@pytest.mark.parametrize("saved_name", [None, "located.geojsonl", "located.geojson"])
def test_flight_equals_the_pipeline(detector, run_detect, uavcv, flight, saved_name):
    name = saved_name or "located.geojsonl"
    uavcv(f"locate --yaw 0 -o {name}", run_detect(flight).stdout)
    uavcv(f"dedupe {name} -o expected.geojson")
    located = (
        api.load_dataset(name)
        if saved_name
        else api.geolocate_detections(detector.run(flight), yaw=0)
    )
    features = get_features(api.deduplicate_detections(located))
    assert features == read_features("expected.geojson")
    assert [feature["properties"]["views"] for feature in features] == [2]


def test_overlapping_rasters_are_deduplicated(detector):
    samples = detector.run([save_raster(name, SCENE) for name in ("a.tif", "b.tif")])
    features = get_features(api.deduplicate_detections(api.geolocate_detections(samples)))
    assert [feature["properties"]["views"] for feature in features] == [2, 2]
    assert all(feature["geometry"] for feature in features)


def test_photo_without_a_pose_fails(detector):
    with pytest.warns(api.UavcvWarning, match="GPS"):
        (sample,) = api.geolocate_detections(detector.run(save_photo("a.png", SCENE)))
    assert "GPS" in sample.error
    assert len(sample.objects) == 2


def test_failed_samples_are_never_negatives(detector):
    samples = list(detector.run([save_raster("ortho.tif", SCENE), "missing.tif"]))
    Path("trees.geojson").write_text("previous")
    save_voc("ortho.xml", BOXES)
    for call in (
        lambda: api.save_detections(samples, "trees.geojson"),
        lambda: api.save_detections(samples, "streams/"),
        lambda: api.save_dataset(samples, "dataset"),
        lambda: api.evaluate_predictions(samples, "ortho.xml"),
        lambda: api.draw_detections(samples[1], "overlay.png"),
    ):
        with pytest.raises(api.UavcvError, match=r"missing\.tif"):
            call()
    assert Path("trees.geojson").read_text() == "previous"
    assert len(read_features("trees.geojson.partial")) == 2
    assert not any(map(Path.exists, map(Path, ["dataset", "overlay.png", "streams/.uavcv.json"])))


def test_inputs_are_never_replaced(detector):
    (sample,) = detector.run(save_raster("ortho.tif", SCENE))
    api.save_detections(sample, "trees.geojson")
    api.save_dataset([sample], "coco")
    land = api.load_dataset(save_landcover_dataset("land", [make_class_map(120, 80)]))
    trees, coco = api.load_dataset("trees.geojson"), api.load_dataset("coco")
    subset = [replace(item, objects=item.objects[:1]) for item in trees.samples]
    expected = read_tree(".")
    calls = [
        lambda: api.draw_detections(sample, Path("ortho.tif").absolute()),
        lambda: api.save_detections(subset, "trees.geojson"),
        lambda: api.save_detections(api.deduplicate_detections(subset), "trees.geojson"),
        lambda: api.save_detections(coco, next(Path("coco").rglob("[!.]*.json"))),
        lambda: api.save_dataset(coco, "coco", force=True),
    ]
    calls += [
        lambda path=path: api.draw_detections(land.samples[0], path)
        for path in Path("land").rglob("*.png")
    ]
    for call in calls:
        with pytest.raises(api.UavcvError, match="input"):
            call()
    assert read_tree(".") == expected
    api.save_detections(sample, "trees.geojson")  # This sample was not loaded from it.


def test_evaluation_equals_the_command(oracle, run_detect, uavcv):
    save_yolo(Path("dataset"), {"train": 1, "val": 2})
    run_detect("dataset/images/val --conf 0.01 -o val.geojsonl")
    expected = uavcv("eval val.geojsonl --truth dataset --split val --json").json
    del expected["tags"]
    val_set = api.load_dataset("dataset", split="val")
    samples = api.load_detector(oracle, conf=0.01).run(item.image for item in val_set.samples)
    for predictions in (samples, "val.geojsonl", api.load_dataset("val.geojsonl")):
        assert api.evaluate_predictions(predictions, val_set).to_dict() == expected


def test_pixel_evaluation_equals_the_command(uavcv, color_table):
    save_landcover_dataset("land", [make_class_map(120, 80, seed=7)])
    truth = api.load_dataset("land")
    uavcv(f"classify {truth.samples[0].image} -m {color_table} -o land.geojsonl")
    expected = uavcv("eval land.geojsonl --truth land --json").json
    del expected["tags"]
    assert expected["task"] == "pixels"
    for ground_truth in ("land", truth):
        evaluation = api.evaluate_predictions(api.load_dataset("land.geojsonl"), ground_truth)
        assert evaluation.to_dict() == expected


def test_evaluation_checks_pairing(detector):
    dataset = api.load_dataset(save_yolo(Path("dataset"), {"train": 2, "val": 2}))
    val_set = dataset.select_split("val")
    samples = list(detector.run("dataset/images/val"))
    save_photo("other/0.png", SCENE)
    for predictions, ground_truth, expected in [
        (samples, dataset, "has the splits"),
        (samples[:1], val_set, "has no result"),
        (samples * 2, val_set, "more than once"),
        (detector.run("other"), val_set, "is 900 x 200"),
    ]:
        with pytest.raises(api.UavcvError, match=expected):
            api.evaluate_predictions(predictions, ground_truth)


def test_messages_name_parameters(detector, flight):
    dataset = api.load_dataset(save_yolo(Path("dataset"), {"train": 1, "val": 2}))
    samples = list(detector.run("dataset/images/val"))
    with pytest.raises(api.UavcvError, match="pass only_run=True to score"):
        api.evaluate_predictions(samples[:1], dataset.select_split("val"))
    api.evaluate_predictions(samples[:1], dataset.select_split("val"), only_run=True)
    with pytest.raises(api.UavcvError, match=r"has no band 9; check bands=$"):
        api.open_image(f"{flight}/0.jpg", bands=[9]).read((0, 0, 1, 1))
    with pytest.raises(api.UavcvError, match=r"^a --height\.tif: "):
        api.open_image("a --height.tif")


def test_pose_and_label_parameters_equal_the_options(detector, flight, uavcv):
    samples = list(detector.run(flight))
    api.save_detections(samples, "objects.geojsonl")
    located = api.geolocate_detections(samples, focal=50)
    expected = uavcv("locate objects.geojsonl --focal 50").metadata_records
    assert [sample.metadata["pose"] for sample in located] == [item["pose"] for item in expected]
    Path("a.csv").write_text("image_path,xmin,ymin,xmax,ymax,type\nflight/0.jpg,1,1,9,9,oak\n")
    assert api.load_dataset("a.csv", label_field="type").classes == ["oak"]


@pytest.mark.parametrize("format_name", ["coco", "voc"])
def test_saved_dataset_equals_the_command(uavcv, format_name):
    save_yolo(Path("dataset"), {"train": 2, "val": 1})
    uavcv(f"convert dataset --rename Tree=oak --to {format_name} -o expected/")
    dataset = api.load_dataset("dataset", rename={"Tree": "oak"})
    api.save_dataset(dataset, "actual", format=format_name)
    assert dataset.classes == ["oak"]
    assert read_tree("actual") == read_tree("expected")


def test_drawing_equals_the_command(detector, run_detect, uavcv):
    save_voc("ortho.xml", BOXES[:1])
    uavcv("draw --truth ortho.xml -o a.png", run_detect(save_raster("ortho.tif", SCENE)).stdout)
    (sample,) = detector.run("ortho.tif")
    path = api.draw_detections(sample, "b.png", ground_truth="ortho.xml")
    assert path.read_bytes() == Path("a.png").read_bytes()


def test_calls_restore_global_settings(detector):
    expected = csv.field_size_limit(), pyogrio.get_gdal_config_option("OGR_CURRENT_DATE")
    samples = list(detector.run(save_raster("ortho.tif", SCENE)))
    for name in ("trees.gpkg", "trees.csv", "trees.kml"):
        api.save_detections(samples, name)
        assert len(api.load_dataset(name, images="ortho.tif").objects) == 2
    assert (csv.field_size_limit(), pyogrio.get_gdal_config_option("OGR_CURRENT_DATE")) == expected


def test_open_image():
    with api.open_image(save_raster("ortho.tif", SCENE), bands=[3, 2, 1]) as image:
        assert (image.width, image.height, image.dtype) == (900, 200, np.uint8)
        assert np.array_equal(image.read((10, 20, 60, 90)).rgb, SCENE[20:90, 10:60, ::-1])
