"""Help text, manual pages and documented examples match the implementation."""

import re
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import shapely

from tests.conftest import ROOT
from tests.support.dng import save_dng
from tests.support.flights import SIZE, CameraPose, format_mavic_cue, save_shapes, save_video
from tests.support.sam import cache_sam_oracle
from tests.support.scenes import (
    make_class_map,
    make_feature_collection,
    make_scene,
    save_classification_dataset,
    save_landcover_dataset,
    save_photo,
    save_raster,
    save_voc,
    save_yolo,
)
from uavcv import manual

TREE = np.array([[2.0, 3, 0]])
CONTEXTS = {context.command_path: context for context in manual.iter_contexts()}
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_commands(page):
    """Return the uavcv commands in the `sh` blocks of `page`."""
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)
    commands = re.split(r"(?<![|\\])\n", "".join(blocks))
    return [line for line in commands if re.search(r"(^|\| |\()uavcv ", line)]


EXAMPLES = {name: manual.get_example_lines(context) for name, context in CONTEXTS.items()}
EXAMPLES |= {page.name: lines for page in PAGES if (lines := extract_commands(page))}


@pytest.fixture(scope="module")
def example_inputs(tmp_path_factory, uavcv, oracle, upscaler, color_table, backbone, classifier):
    with chdir(directory := tmp_path_factory.mktemp("examples")):
        save_example_inputs(uavcv, oracle, upscaler, color_table, backbone, classifier)
    return directory


@pytest.fixture
def workspace(example_inputs):
    shutil.copytree(example_inputs, ".", dirs_exist_ok=True)


def save_example_inputs(uavcv, oracle, upscaler, color_table, backbone, classifier):
    boxes = [[20, 20, 50, 50], [90, 100, 130, 140]]
    save_raster("ortho.tif", make_scene(200, 200, boxes))
    result = uavcv(f"detect -m {oracle} ortho.tif")
    Path("trees.geojsonl").write_text(result.stdout)
    Path("plots.geojson").write_text(
        make_feature_collection(result.features[0]["geometry"]["coordinates"][0])
    )
    save_voc("ortho.xml", boxes)
    save_raster("dsm.tif", make_scene(200, 200, boxes, (100,), (108,)).astype("f4"))
    save_photo("photos/a.jpg", make_scene(200, 200, boxes))
    save_raster("multispectral.tif", make_scene(64, 64, boxes, (60,) * 5, (200,) * 5))
    save_yolo(Path("dataset"), {"train": 2, "val": 2})
    shutil.copy(oracle, "model.onnx")
    cache_sam_oracle()
    save_dng("flight/DJI_0001.DNG", make_scene(128, 96, boxes) / 255)
    shutil.copy(upscaler, "upscaler.pth")
    shutil.copy(color_table, "site.lct")
    save_classification_dataset("species")
    shutil.copytree(backbone, "backbone")
    shutil.copy(classifier, ".")
    save_landcover_dataset("survey", [make_class_map(120, 80, seed) for seed in range(3)])
    for index, shot in enumerate([CameraPose(), CameraPose(east=3)]):
        shot.save_photo(
            f"flown/{index}.jpg",
            make_scene(*SIZE, shot.project_boxes(TREE, 2)[0].round().astype(int)),
        )
    save_video(
        "flown.mp4",
        [make_scene(64, 48, [[9, 9, 30, 30]])] * 20,
        cue=lambda s: format_mavic_cue(CameraPose(4 * s)),
    )
    save_shapes("field.geojson", shapely.box(0, 0, 200, 150))
    Path("rules.toml").write_text('[[rule]]\nname = "trees"\nnotify = ["${MAIL}"]\n')


@pytest.mark.parametrize("name", EXAMPLES)
def test_examples_run(workspace, fork_environment, tile_server, name):
    environment = fork_environment | {"TILES": tile_server.url}
    assert EXAMPLES[name]
    for line in EXAMPLES[name]:
        command = ["bash", "-o", "pipefail", "-c", line]
        process = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert process.returncode == 0, f"{line}\n{process.stderr}"


def test_manual_pages_are_current():
    stored = {path.name: path.read_text() for path in (ROOT / "man").iterdir()}
    assert stored == manual.render_pages(), "run make man"


@pytest.mark.parametrize("name", CONTEXTS)
def test_help_has_examples_and_does_not_import_numpy(uavcv, name):
    result = uavcv(f"{name.removeprefix('uavcv')} --help", PYTHONPROFILEIMPORTTIME="1")
    assert all(line in result.stdout for line in EXAMPLES[name])
    assert all(parameter.help for parameter in CONTEXTS[name].command.params)
    assert "numpy" not in result.stderr


@pytest.mark.parametrize(
    ("words", "expected"),
    [("uavcv det", "detect"), ("uavcv detect --ti", "--tile"), ("uavcv eval --protocol c", "coco")],
)
def test_bash_completion(environment, words, expected):
    script = (
        f'eval "$(uavcv completion bash)"; COMP_WORDS=({words}); COMP_CWORD={words.count(" ")};'
        ' _uavcv_completion uavcv; echo "${COMPREPLY[@]}"'
    )
    assert subprocess.check_output(["bash", "-c", script], env=environment, text=True).split() == [
        expected
    ]


def test_library_example_runs(workspace, environment):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "ARCHITECTURE.md").read_text(), re.DOTALL)
    assert "ortho.tif" in subprocess.check_output(
        [sys.executable, "-c", code], env=environment, text=True
    )


@pytest.mark.parametrize(
    "page", [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")], ids=lambda page: page.name
)
def test_link_targets_exist(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


def test_libraries_are_imported_only_by_owner_package():
    owner_packages = dict.fromkeys(("typer", "rich", "tqdm"), "commands")
    owner_packages |= dict.fromkeys(("torch", "ultralytics", "timm", "spandrel"), "nn")
    owner_packages |= dict.fromkeys(("sklearn", "xgboost"), "classify")
    owner_packages |= dict.fromkeys(("openvino", "onnxruntime", "nncf", "ncnn"), "models")
    owner_packages |= dict.fromkeys(("rawpy", "av"), "imagery") | {"distributed": "core"}
    owner_packages |= dict.fromkeys(("apprise", "fsspec", "paramiko", "pymavlink"), "mission")
    owner_packages |= dict.fromkeys(("requests", "urllib3"), "fetch")
    for path in (ROOT / "uavcv").glob("*/**/*.py"):
        text, package = path.read_text(), path.relative_to(ROOT).parts[1]
        package = "nn" if package == "training" or path.stem == "torch_estimators" else package
        for library in re.findall(r"^\s*(?:from|import) (\w+)", text, re.MULTILINE):
            assert owner_packages.get(library, package) == package, path
