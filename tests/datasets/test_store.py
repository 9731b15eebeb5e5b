import json

import pytest
from PIL import Image

from uavcv.core.errors import UavcvError
from uavcv.datasets.load import load_dataset
from uavcv.datasets.store import save_dataset
from uavcv.labels.dataset import Dataset, Sample
from uavcv.labels.read import LabelReader


@pytest.fixture
def dataset(tmp_path):
    for name in ("images", "labels"):
        (tmp_path / "source" / name).mkdir(parents=True)
    Image.new("RGB", (100, 50)).save(tmp_path / "source/images/a.png")
    (tmp_path / "source/labels/a.txt").write_text("0 0.5 0.5 0.2 0.4\n")
    (tmp_path / "source/classes.txt").write_text("tree\n")
    return load_dataset(LabelReader(), tmp_path / "source")


def test_suffix_selects_label_file(dataset, tmp_path):
    assert save_dataset(dataset, tmp_path / "labels.json") == {}
    (annotation,) = json.loads((tmp_path / "labels.json").read_text())["annotations"]
    assert annotation["bbox"] == [40, 15, 20, 20]


@pytest.mark.parametrize("has_source", [True, False])
def test_directory_round_trip(dataset, tmp_path, has_source):
    dataset = dataset if has_source else Dataset("", dataset.samples)
    save_dataset(dataset, str(tmp_path / "out"), format_name="voc")
    assert load_dataset(LabelReader(), tmp_path / "out").objects.boxes.tolist() == [
        [40, 15, 60, 35]
    ]


def test_invalid_arguments_write_nothing(dataset, tmp_path):
    with pytest.raises(UavcvError, match="contains the input"):
        save_dataset(dataset, tmp_path / "source")
    with pytest.raises(UavcvError, match="format pascal"):
        save_dataset(dataset, tmp_path / "out", format_name="pascal")
    with pytest.raises(UavcvError, match="truncated"):
        save_dataset(Dataset("", [Sample.from_error("a.png", "truncated")]), tmp_path / "out")
    assert not (tmp_path / "out").exists()
