"""Identification of the output layout and the metadata of other tools' ONNX exports."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from tests.support.scenes import make_scene, save_photo, save_raster

WIDTH, HEIGHT = 96, 64
CELL_COUNT = 12 * 8 + 6 * 4 + 3 * 2
CORNERS, CENTER_SIZE = [20, 10, 60, 40], [40, 25, 40, 30]
NORMALIZED = list(np.divide(CENTER_SIZE, [WIDTH, HEIGHT] * 2))
YOLOV5 = {"stride": "32", "names": "{0: 'car', 1: 'truck'}"}
ULTRALYTICS = YOLOV5 | {"task": "detect", "imgsz": "[64, 96]"}


def make_rows(row, row_count):
    return np.vstack([row, np.zeros((row_count - 1, len(row)))])


def make_deepness_metadata(**values):
    values = {"model_type": "Detector", "class_names": {1: "truck", 0: "car"}} | values
    return {key: json.dumps(value) for key, value in values.items()}


def save_model(output, metadata, gains=0, dtype=np.float32, width=WIDTH):
    """Save m.onnx, which returns `output` plus `gains` times its mean input, and a.png."""
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    nodes = [
        helper.make_node("Cast", ["images"], ["values"], to=TensorProto.FLOAT),
        helper.make_node("ReduceMean", ["values"], ["mean"], keepdims=0),
        helper.make_node("Mul", ["mean", "gains"], ["offset"]),
        helper.make_node("Add", ["constant", "offset"], ["output0"]),
    ]
    constants = {"constant": output[None], "gains": np.add(gains, 1e-12)}
    graph = helper.make_graph(
        nodes,
        "main",
        [helper.make_tensor_value_info("images", element_type, (1, 3, HEIGHT, width))],
        [helper.make_tensor_value_info("output0", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(np.float32(array), name) for name, array in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    helper.set_model_props(model, metadata)
    onnx.save(model, "m.onnx")
    save_photo("a.png", make_scene(64, 64, [[9, 9, 30, 30]]))


def assert_one_object(result, label="truck", score=0.72):
    [detection] = result.objects
    assert (detection["label"], detection["score"]) == (label, pytest.approx(score))
    assert detection["box"] == pytest.approx(CORNERS, abs=0.01)


OUTPUTS = {
    "yolov8": (make_rows([*CENTER_SIZE, 0.1, 0.72], CELL_COUNT).T, ULTRALYTICS),
    "end-to-end": (make_rows([*CORNERS, 0.72, 1], 300), ULTRALYTICS),
    "yolov5": (make_rows([*CENTER_SIZE, 0.9, 0.1, 0.8], 3 * CELL_COUNT), YOLOV5),
    "rtdetr": (make_rows([*NORMALIZED, 0.72, 1], 300), ULTRALYTICS),
    "rtdetr-queries": (make_rows([*NORMALIZED, 0.1, 0.72], 300), ULTRALYTICS),
    "deepness-yolov6": (
        make_rows([*CENTER_SIZE, 1, 0.1, 0.72], CELL_COUNT),
        make_deepness_metadata(det_type="YOLO_v6"),
    ),
}
OUTPUTS["yolov6"] = (np.maximum(OUTPUTS["deepness-yolov6"][0], np.eye(7)[4]), YOLOV5)


@pytest.mark.parametrize("name", OUTPUTS)
def test_layouts_decode_to_same_object(uavcv, name):
    save_model(*OUTPUTS[name])
    assert_one_object(uavcv("detect a.png -m m.onnx"))


@pytest.mark.parametrize("name", [name for name in OUTPUTS if "deepness" not in name])
def test_classes_option_replaces_missing_metadata(uavcv, name):
    save_model(OUTPUTS[name][0], {})
    assert uavcv("detect a.png -m m.onnx", status=1).has_message("m.onnx", "--classes")
    assert_one_object(uavcv("detect a.png -m m.onnx --classes car,truck"))
    assert uavcv("detect a.png -m m.onnx --classes car", status=1).has_message("m.onnx", "class")


def test_classes_option_renames_and_invalidates_results(uavcv):
    save_model(*OUTPUTS["yolov8"])
    Path("names.txt").write_text("\ufeffsmall car\r\nbus\r\n\r\n")
    uavcv("detect a.png -m m.onnx --classes car,van -o out/")
    uavcv("detect a.png -m m.onnx --classes names.txt -o out/")
    assert_one_object(uavcv("filter out"), "bus")
    assert uavcv("detect a.png -m m.onnx --classes a,b,c", status=1).has_message("expected 2")


@pytest.mark.parametrize(("metadata", "options"), [(YOLOV5, ""), ({}, "--classes car,truck")])
def test_yolov5_segmenter_returns_polygon_of_its_prototype(uavcv, metadata, options):
    """A row ends in 32 mask coefficients, and the second output has the prototypes at stride 4."""
    output = make_rows([*CENTER_SIZE, 0.9, 0.1, 0.8, *np.eye(32)[5]], 3 * CELL_COUNT)
    save_model(output, metadata)
    prototypes = np.full((1, 32, HEIGHT // 4, WIDTH // 4), -1, np.float32)
    prototypes[0, 5, 4:9, 6:12] = 1
    model = onnx.load("m.onnx")
    model.graph.initializer.append(numpy_helper.from_array(prototypes, "prototypes"))
    model.graph.node.append(helper.make_node("Add", ["prototypes", "offset"], ["output1"]))
    model.graph.output.append(helper.make_tensor_value_info("output1", TensorProto.FLOAT, None))
    onnx.save(model, "m.onnx")
    [detection] = uavcv(f"detect a.png -m m.onnx {options}").objects
    assert (detection["label"], detection["score"]) == ("truck", pytest.approx(0.72))
    [[ring]] = detection["outline"]
    assert [*np.min(ring, 0), *np.max(ring, 0)] == pytest.approx([24, 16, 48, 36], abs=0.6)


def test_six_columns_of_one_class_are_disambiguated(uavcv):
    save_model(make_rows([*CENTER_SIZE, 0.9, 0.8], 3 * CELL_COUNT), {}, dtype=np.float16)
    assert_one_object(uavcv("detect a.png -m m.onnx --classes truck"))
    save_model(make_rows([*CORNERS, 0.72, 0], 300), {})
    assert_one_object(uavcv("detect a.png -m m.onnx --classes truck"))


@pytest.mark.parametrize(
    "output",
    [
        make_rows([0.3, 0.4, 2.1, 1.9, 0.9, 0.1, 0.8], CELL_COUNT),  # YOLOX.
        make_rows([*CENTER_SIZE, -4, 3], CELL_COUNT).T,  # Logits.
        np.zeros((2, HEIGHT, WIDTH)),  # Semantic segmentation.
        np.array([0.1, 0.9]),  # A classifier.
    ],
)
def test_unknown_layout_is_rejected(uavcv, output):
    save_model(output, {})
    result = uavcv("detect a.png -m m.onnx --classes car,truck", status=1)
    assert result.has_message("m.onnx", str((1, *output.shape)))


def test_deepness_metadata_sets_resolution_threshold_and_standardization(uavcv):
    output = make_rows([*CENTER_SIZE, 0, 0.5], CELL_COUNT).T
    metadata = make_deepness_metadata(
        resolution=20, det_conf=0.3, standardization_mean=[0.4] * 3, standardization_std=[0.5] * 3
    )
    save_model(output, metadata, gains=output == 0.5, width=HEIGHT)
    rgb = np.full((128, 128, 3), 128, np.uint8)
    rgb[:2, :2] = 127
    save_raster("a.tif", rgb)
    uavcv("export m.onnx --format openvino -o exported/")
    for model in ("m.onnx", "exported"):
        result = uavcv(f"detect a.tif -m {model}")
        [detection] = result.objects
        assert detection["box"] == pytest.approx(np.multiply(CORNERS, 2), abs=0.5)
        assert detection["score"] == pytest.approx(0.5 + (128 / 255 - 0.4) / 0.5, abs=1e-3)
        assert (detection["label"], result.metadata_records[0]["threshold"]) == ("truck", 0.3)


def test_exported_directory_keeps_layout(uavcv):
    save_model(make_rows([*np.divide(CENTER_SIZE, HEIGHT), 0.72, 1], 9), ULTRALYTICS, width=HEIGHT)
    uavcv("export m.onnx --format openvino -o exported/")
    assert_one_object(uavcv("detect a.png -m exported"))


def test_deepness_segmentor_is_rejected(uavcv):
    save_model(np.zeros((2, HEIGHT, WIDTH)), make_deepness_metadata(model_type="Segmentor"))
    assert uavcv("detect a.png -m m.onnx", status=1).has_message("m.onnx", "Segmentor")
