"""Features, training and running classifiers."""

import json
import shutil
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest
import rasterio
import timm
import torch
from PIL import Image

from tests.conftest import ROOT
from tests.support.downloads import download_model
from tests.support.scenes import (
    CLASS_COLORS,
    make_class_map,
    make_metadata_record,
    make_record,
    make_terrain,
    render_class_map,
    save_classification_dataset,
    save_coco,
    save_photo,
    save_raster,
    to_json_lines,
    write_text,
)

NAMES = list(CLASS_COLORS)


@pytest.fixture
def train_classifier(uavcv, backbone):
    return lambda line, **options: uavcv(
        f"train classifier --backbone {backbone} -o m.clf {line}", **options
    )


def get_labels(result):
    return [detection["label"] for detection in result.objects]


def test_features_match_timm_and_are_rotation_invariant(uavcv, backbone):
    save_photo("a.png", image := make_terrain(64, 64))
    save_photo("b.png", np.rot90(image)[::-1])
    line = f"features - --backbone {backbone} --precision f32 -o f.npz --views"
    uavcv(f"{line} 1", "a.png\nb.png\n")
    network = timm.create_model(f"local-dir:{backbone}", pretrained=True, num_classes=0).eval()
    mean, std = (np.array(network.pretrained_cfg[key]) for key in ("mean", "std"))
    expected = network(torch.tensor((image / 255 - mean) / std).float().permute(2, 0, 1)[None])
    with np.load("f.npz") as stored:
        assert stored["images"].tolist() == ["a.png", "b.png"]
        assert stored["features"][0] == pytest.approx(expected[0].detach().numpy(), abs=1e-4)
        assert np.abs(np.diff(stored["features"], axis=0)).max() > 1e-3
    uavcv(f"{line} 8", "a.png\nb.png\n")
    assert np.abs(np.diff(np.load("f.npz")["features"], axis=0)).max() < 1e-5


def test_features_are_cached_by_content(uavcv, backbone, environment):
    def extract_features(name, options=""):
        uavcv(f"features {name} --backbone {backbone} {options} -o f.npz")
        return np.load("f.npz")["features"][0]

    directory = Path(environment["XDG_CACHE_HOME"], "uavcv/features-1")
    before, first = (
        set(directory.glob("*")),
        extract_features(save_photo("a.png", make_terrain(50, 50, 77))),
    )
    (entry,) = set(directory.glob("*")) - before
    np.savez(entry, facts=np.load(entry)["facts"], features=first + 1)
    assert (extract_features(shutil.copy("a.png", "b.png")) == first + 1).all()
    assert (extract_features("a.png", "--no-cache") == first).all()
    assert (extract_features("a.png", "--steps clahe") != first + 1).any()
    entry.write_bytes(entry.read_bytes().replace((first + 1).tobytes(), (first + 2).tobytes()))
    assert (extract_features("a.png") == first).all()


@pytest.mark.parametrize("head", ["lda", "svm", "rf", "xgboost", "mlp", "finetune --epochs 40"])
def test_heads_train_and_predict_without_training_libraries(uavcv, train_classifier, head):
    save_classification_dataset("d/train", 10)
    save_classification_dataset("d/val", 2, seed=50)
    report = train_classifier(f"d --head {head} -j 1 --json").json
    assert (report["accuracy"], report["held_out"], report["truth"]) == (1, "val", 6)
    result = uavcv("classify d/val -m m.clf", PYTHONPROFILEIMPORTTIME="1")
    assert get_labels(result) == np.repeat(NAMES, 2).tolist()
    assert all(
        0.5 < detection["score"] <= 1 and detection["box"] == [0, 0, 40, 40]
        for detection in result.objects
    )
    assert not {"torch", "sklearn", "xgboost"} & set(result.stderr.split())


def test_model_is_identical_across_input_types_and_job_counts(uavcv, train_classifier, backbone):
    save_classification_dataset("d")
    write_text("d/.DS_Store", "x")
    write_text("d/Sand/Thumbs.db", "x")
    write_text("d/Sand/._Sand0.png", "x")
    assert train_classifier("d -j 1 --json").json["held_out"] == "folds"
    first = Path("m.clf").read_bytes()
    uavcv(f"features d --backbone {backbone} --no-cache -j 3 -o f.npz")
    uavcv("train classifier f.npz -o m.clf")
    assert Path("m.clf").read_bytes() == first
    assert list(train_classifier("d/Water d/Grass --json").json["classes"]) == ["Grass", "Water"]
    assert uavcv("train classifier f.npz --steps wb -o m.clf", status=2).has_message(
        "require the images"
    )


def test_training_logs_progress_without_a_terminal(train_classifier):
    save_classification_dataset("d", 8)
    lines = train_classifier("d").stderr.splitlines()
    assert len(lines) == 20 and lines[-1] == "uavcv: 100%: 24 of 24 examples"
    assert not train_classifier("d -q").stderr


def test_version_1_transformer_features_train_a_matching_classifier(uavcv):
    network = timm.create_model("test_vit")
    timm.models._hub.save_for_hf(network, "vit", safe_serialization=True)
    uavcv(f"features {save_classification_dataset('d', 3)} --backbone ./vit --views 1 -o f.npz")
    arrays = dict(np.load("f.npz"))
    assert arrays["features"].shape[1] == 4 * 3 * network.embed_dim
    metadata = json.loads(arrays["facts"].tobytes())
    del metadata["backbone"]["version"]
    old_features = arrays["features"][:, : 3 * 2 * network.embed_dim]
    np.savez(
        "old.npz", **arrays | {"facts": json.dumps(metadata).encode(), "features": old_features}
    )
    uavcv("train classifier old.npz -o m.clf")
    assert len(uavcv("classify d -m m.clf").objects) == 9


def test_training_accepts_mixed_sizes_depths_and_grayscale(uavcv, train_classifier):
    save_classification_dataset("d")
    save_photo("d/Sand/wide.jpg", render_class_map(np.full((30, 1300), 2)))
    save_raster(
        "d/Water/deep.tif", render_class_map(np.full((70, 70), 3)) * np.uint16(257), crs=None
    )
    for n in range(3):
        save_photo(f"d/Ash/{n}.png", render_class_map(np.zeros((9 + n, 20), int), n)[..., 0])
    assert train_classifier("d --json").json["accuracy"] == 1
    result = uavcv("classify d/Water/deep.tif d/Ash/0.png d/Sand/wide.jpg -m m.clf")
    assert get_labels(result) == ["Water", "Ash", "Sand"]


def test_enhancement_steps_are_recorded_and_applied_once(uavcv, train_classifier, upscaler):
    save_classification_dataset("d")
    shutil.copy(upscaler, "up.pth")
    save_photo("a.png", make_terrain(40, 40))
    train_classifier("d --steps esrgan,clahe --weights up.pth --precision f32")
    uavcv("enhance a.png --steps esrgan,clahe --weights up.pth --precision f32 -o b.png")
    Path("up.pth").unlink()
    uavcv("enhance a.png --steps wb -o c.png")
    a, b, c = (
        detection["score"]
        for detection in uavcv("classify a.png b.png c.png -m m.clf --precision f32").objects
    )
    assert a == b != c
    uavcv("enhance d --steps clahe -o e/")
    train_classifier("e")
    uavcv("enhance a.png --steps clahe -o b.png")
    assert (
        len({detection["score"] for detection in uavcv("classify a.png b.png -m m.clf").objects})
        == 1
    )


def test_orthomosaic_is_classified_by_window(uavcv, classifier):
    class_map = make_class_map(230, 160)
    class_map[:40, :60] = 0
    save_raster(
        "a.tif", render_class_map(class_map, noise=25) * (class_map > 0)[..., None], nodata=0
    )
    result = uavcv(f"classify a.tif -m {classifier}")
    assert len(result.objects) == 6 * 4 - 1 and result.objects[-1]["box"] == [200, 120, 230, 160]
    assert sum(detection["area_m2"] for detection in result.objects) == pytest.approx(
        23 * 16 - 16, rel=0.01
    )
    uavcv(f"classify a.tif -m {classifier} -o map.tif")
    with rasterio.open("map.tif") as file:
        assert file.crs and (file.read(1)[40:, :200] == class_map[40:, :200]).all()
        assert ((file.read(1) == 255) == (class_map == 0)).all()
    assert len(uavcv(f"classify a.tif -m {classifier} --whole").objects) == 1
    assert len(uavcv(f"classify a.tif -m {classifier} --tile 120").objects) == 4
    save_raster("b.tif", render_class_map(class_map, noise=25) * (np.arange(230) >= 36)[:, None])
    assert min(uavcv(f"classify b.tif -m {classifier}").boxes)[0] == 40
    assert uavcv("draw map.tif -o drawn.png").stdout == "drawn.png\n"


def test_classifier_trains_on_objects_and_relabels_them(uavcv, train_classifier):
    save_photo("a.png", render_class_map(class_map := make_class_map(200, 160, 1), noise=25))
    cells = [(x, y) for y in range(0, 160, 40) for x in range(0, 200, 40)]
    annotations = [{"bbox": [x, y, 40, 40], "category_id": int(class_map[y, x])} for x, y in cells]
    save_coco("truth.json", {"a.png": annotations}, NAMES, (200, 160))
    train_classifier("truth.json")
    trees = [
        make_record("a.png", [x + 2, y, x + 40, y + 38], score=0.4, id=x) for x, y in cells[::-1]
    ]
    stream = to_json_lines(
        *trees,
        make_record("a.png", [300, 0, 340, 40]),
        make_metadata_record("a.png"),
        make_metadata_record("none.png"),
    )
    result = uavcv("classify --objects - -m m.clf", stream)
    assert get_labels(result) == [*(NAMES[class_map[y, x] - 1] for x, y in cells[::-1]), "tree"]
    expected = {
        "id": 160,
        "detected_label": "tree",
        "detected_score": 0.4,
        "box": [162, 120, 200, 158],
    }
    assert expected.items() <= result.objects[0].items() and len(result.metadata_records) == 2
    scored = uavcv("eval --truth truth.json --task labels --json", result.stdout).json
    assert (scored["accuracy"], scored["truth"]) == (1, 20)
    other = to_json_lines(trees[0], make_metadata_record("a.png", width=9, height=9))
    assert uavcv("classify --objects - -m m.clf", other, status=1).has_message("200 x 160")


def test_classify_streams_results_and_isolates_failures(environment, classifier):
    save_classification_dataset("d", 1)
    Path("cut.png").write_bytes(Path("d/Sand/Sand0.png").read_bytes()[:200])
    command, pipe = ["uavcv", "classify", "-", "-m", classifier], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, text=True) as process:
        for name, key, value in (
            ("cut.png", "status", "failed"),
            ("d/Water/Water0.png", "label", "Water"),
        ):
            print(name, file=process.stdin, flush=True)
            assert json.loads(process.stdout.readline())["properties"][key] == value
        process.communicate()
    assert process.returncode == 1


def test_eval_scores_labels_and_plots_errors(uavcv):
    save_classification_dataset("d", 2)
    predicted_labels = {
        "Grass0": "Grass",
        "Grass1": "Water",
        "Sand0": "sand",
        "Sand1": "Sand",
        "Water0": "Water",
    }
    stream = to_json_lines(
        *(
            make_record(f"d/{n[:-1]}/{n}.png", [0, 0, 40, 40], c, 0.8)
            for n, c in predicted_labels.items()
        )
    )
    report = uavcv("eval --truth d --task labels --json --plots p/", stream).json
    assert report["confusion"]["matrix"][:3] == [[1, 0, 1, 0], [0, 2, 0, 0], [0, 0, 1, 1]]
    expected = {
        "accuracy": 4 / 6,
        "precision": 2.5 / 3,
        "recall": 2 / 3,
        "f1": 13 / 18,
        "calibration_error": 0,
    }
    assert {key: report[key] for key in expected} == pytest.approx(expected, abs=1e-5)
    sheet = np.array(Image.open("p/mistakes.png"))[60:160]
    assert sheet[:, 40:140].mean(axis=(0, 1)) == pytest.approx(CLASS_COLORS["Grass"], abs=5)
    assert sheet[:, 240:340].mean(axis=(0, 1)) == pytest.approx(CLASS_COLORS["Water"], abs=5)
    assert "80.0% of 5" in uavcv("eval --truth d --only-run", stream).stdout
    uavcv("eval --truth d --require accuracy=0.7", stream, status=3)


def test_invalid_examples_are_reported(uavcv, train_classifier):
    save_classification_dataset("d", names=["Sand"])
    for source in ("d", "d/Sand"):
        assert train_classifier(source, status=1).has_message("only one class, Sand")
    save_classification_dataset("d", 1, names=["Water"])
    assert train_classifier("d").has_message("only one image of Water")
    assert get_labels(uavcv("classify d/Water -m m.clf")) == ["Water"]
    Path("m.clf").unlink()
    save_classification_dataset("d", 3)
    write_text("d/Sand/Sand1.png", "not a picture")
    assert train_classifier("d", status=1).has_message("Sand1.png") and not Path("m.clf").exists()


def test_unavailable_backbone_is_reported(uavcv, tile_server):
    line = f"train classifier {save_classification_dataset('d')} -o m.clf --backbone"
    assert uavcv(f"{line} ./absent", status=1).has_message("absent", "model.safetensors")
    hub = tile_server.url.partition("/{")[0]
    failed = uavcv(f"{line} nobody/nothing -q", status=1, HF_ENDPOINT=hub, no_proxy="127.0.0.1")
    assert failed.has_message("nobody/nothing", "cannot be downloaded", "--backbone")


def test_loading_model_does_not_execute_pickle(uavcv, classifier, color_table):
    class Trap:
        def __reduce__(self):
            return open, ("ran", "w")

    save_classification_dataset("d", 1)
    shutil.copy(color_table, "table.clf")
    with (
        zipfile.ZipFile(shutil.copy(classifier, "m.clf"), "a") as file,
        file.open("head/x.npy", "w") as part,
    ):
        np.save(part, np.array([Trap()]))
    assert uavcv("classify d -m m.clf", status=1).has_message("m.clf") and not Path("ran").exists()
    assert uavcv("classify d -m table.clf", status=1).has_message("not from uavcv train classifier")
    assert uavcv(f"classify d -m {color_table} --tile 40", status=2).has_message(".clf")


@pytest.mark.parametrize("head", ["svm", "rf", "mlp"])
def test_version_1_classifier_still_runs(uavcv, head):
    """The stored backbone's features are an image's mean color."""
    result = uavcv(
        f"classify {save_classification_dataset('d', 1)} -m"
        f" {ROOT}/tests/stored/version-1-{head}.clf"
    )
    assert get_labels(result) == NAMES and all(
        detection["score"] > 0.8 for detection in result.objects
    )


def test_dinov2_classifies_real_scenes(uavcv, shared_directory):
    backbone = download_model("facebook/dinov2-small")
    scenes, names = shared_directory / "data/ucmerced-classes", ["forest", "harbor", "river"]
    directories = " ".join(f"{scenes}/val/{name}" for name in names)
    line = f"train classifier {directories} --backbone {backbone} --views 1 -o m.clf --json"
    assert uavcv(line).json["accuracy"] > 0.9
    unseen = "\n".join(f"{scenes}/train/{name}/{name}10.jpg" for name in names)
    assert get_labels(uavcv("classify - -m m.clf", unseen)) == names
