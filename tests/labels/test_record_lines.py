"""Records that are kept as lines give the same results as records that are parsed."""

import io
import json
from pathlib import Path

import numpy as np
import pytest

import uavcv as api
from tests.support import flights
from tests.support.scenes import make_metadata_record, save_raster, to_json_lines
from uavcv.labels import stream
from uavcv.labels.features import PART_SIZE


def make_features(image, count, **properties):
    corners = np.random.default_rng(count).uniform(0, 50, (count, 2))
    return [
        {
            "type": "Feature",
            "geometry": None,
            "properties": {"image": image, "label": "café", "score": index % 10 / 10, "box": box}
            | properties,
        }
        for index, box in enumerate(np.hstack([corners, corners + 9.5]).round(2).tolist())
    ]


class ChunkedFile(io.BytesIO):
    def read1(self, size):
        return super().read1(min(size, 777))


def test_output_does_not_depend_on_chunk_boundaries():
    features = make_features("a.jpg", PART_SIZE + 3) + make_features("b.jpg", 9, area_px=3)
    features[-4]["properties"]["ignore"] = True
    content = to_json_lines(*features).encode()
    outputs = io.BytesIO(), io.BytesIO()
    for file, output in zip((io.BytesIO(content), ChunkedFile(content)), outputs, strict=True):
        stream.write_stream(stream.read_stream(file, "input"), output)
    assert outputs[0].getvalue() == outputs[1].getvalue()
    for feature in features:
        feature["properties"].setdefault("area_px", 90.25)
    assert list(map(json.loads, outputs[0].getvalue().splitlines())) == features


def test_large_file_gives_the_output_and_errors_of_stdin(uavcv):
    features = make_features("a.jpg", 6000, note="x" * 900)  # Enough for a child to decode.
    features[3000]["geometry"] = {"type": "Point", "coordinates": [1e-7, 0]}
    content = to_json_lines(*features, make_metadata_record("a.jpg")) + "not JSON\n"
    Path("a.geojsonl").write_text(content)
    from_file, from_stdin = uavcv("filter a.geojsonl", status=1), uavcv("filter", content, status=1)
    assert from_file.objects == from_stdin.objects and len(from_file.objects) == 6000
    assert "line 6002 is not JSON" in from_file.stderr


def test_unchanged_record_keeps_its_bytes(uavcv):
    line = (
        '{"properties": {"label": "a", "image": "a.jpg", "box": [0, 0, 2.50, 2], "area_px": 5,'
        ' "id": 123456789012345678901234567890}, "geometry": null, "type": "Feature"}'
    )
    assert uavcv("filter --min-area 5px", f"{line}\r\n").stdout.strip() == line
    assert json.loads(uavcv("filter --rename a=b", line).stdout)["properties"]["label"] == "b"


@pytest.mark.parametrize("image", ["a.jpg", "a.tif"])
def test_locate_agrees_for_lines_and_parsed_records(uavcv, image):
    flights.CameraPose().save_photo("a.jpg")
    save_raster("a.tif", np.zeros((480, 640, 3), np.uint8))
    features = make_features(image, 20, note={"text": '"}} %b'})
    outputs = [
        uavcv("locate", to_json_lines(*items, make_metadata_record(image))).stdout
        for items in (features, [feature | {"id": 1} for feature in features])
    ]
    from_lines, from_dicts = (list(map(json.loads, text.splitlines()))[:-1] for text in outputs)
    assert [feature | {"id": 1} for feature in from_lines] == from_dicts
    assert all(feature["geometry"] for feature in from_lines)


def test_library_saves_mutated_labels(tmp_path):
    path = tmp_path / "input.geojsonl"
    path.write_text(to_json_lines(*make_features("a.jpg", 2), make_metadata_record("a.jpg")))
    dataset = api.load_dataset(path)
    dataset.samples[0].objects.labels[0] = "edited"
    api.save_detections(dataset, tmp_path / "output.geojsonl")
    assert (tmp_path / "output.geojsonl").read_text().count("edited") == 1
