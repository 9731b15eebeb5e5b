"""The papers' Makefiles, on tiny synthetic data."""

import csv
import subprocess
from functools import partial
from pathlib import Path

import pytest
import shapely

from tests.conftest import ROOT
from tests.support.autopilots import ArduCopter
from tests.support.flights import make_orchard, save_shapes, simulate_flight
from tests.support.scenes import (
    make_class_map,
    read_tree,
    render_class_map,
    save_classification_dataset,
    save_landcover_dataset,
    save_photo,
    save_yolo,
)


def run_make(environment, example, *settings):
    command = ["make", "-j3", "-f", ROOT / f"examples/{example}/Makefile", *settings]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_yolo_c3_builds_tables_incrementally(fork_environment):
    settings = [
        "DATA=my data",
        "FOLDS=2",
        "SPLIT=--no-match",
        "IMGSZ=64",
        "WEIGHTS=none",
        "EPOCHS=1",
    ]
    run = partial(run_make, fork_environment, "yolo-c3", *settings)
    save_landcover_dataset("my data", [make_class_map(80, 80, seed, 20) for seed in range(6)])
    run()
    tables = ["table-3.txt", "table-4.txt", "table-5.md", "table-6.md", "summary.md"]
    assert all("Water" in Path("work", name).read_text() for name in tables)
    assert "| table | all | 0.9" in Path("work/table-5.md").read_text()
    assert Path("work/plots/fusion-2/confusion.png").exists()
    assert "uavcv" not in run()
    dry_run_output = run("-n", "EPOCHS=2")
    assert "uavcv train" in dry_run_output and "uavcv lct" not in dry_run_output
    save_photo("my data/images/0.png", render_class_map(make_class_map(80, 80)[::-1]))
    assert "uavcv split" in run("-n")


def test_plant_species_builds_tables_and_extracts_features_once(
    fork_environment, backbone, upscaler
):
    settings = [
        f"MERCED={save_classification_dataset('d', 5)}",
        "CLASSES=Sand Water",
        f"BACKBONE={backbone}",
        f"UPSCALER={upscaler}",
    ]
    settings += ["HEADS=svm rf", "NETWORKS="]
    assert run_make(fork_environment, "plant-species", *settings).count("uavcv features") == 4
    assert "| esrgan+wb | rf |" in Path("work/table-1.md").read_text()
    assert "| base | 1.000 |" in Path("work/table-2.md").read_text()
    assert "+ xgboost |" in Path("work/table-3.md").read_text()
    assert "uavcv" not in run_make(fork_environment, "plant-species", *settings)


@pytest.mark.parametrize(
    ("example", "settings", "table", "run_count", "expected_text"),
    [
        (
            "drone-yolo",
            ["ABLATION=head"],
            "ablation",
            14,
            "--set sandwich=false --set repvgg=false",
        ),
        ("fallen-fruit", ["ATTENTION=cbam"], "attention", 15, "bifpn=false --set attention=cbam"),
        (
            "color-spaces",
            ["MODELS=yolo11n", "SPACES=log"],
            "map50",
            18,
            "work/data/log --arch yolo11n",
        ),
    ],
)
def test_detector_example_schedules_all_runs_and_builds_table(
    fork_environment, example, settings, table, run_count, expected_text
):
    save_yolo(Path("my data"), {"train": 4, "val": 2})
    run = partial(run_make, fork_environment, example, "DATA=my data")
    assert run("-n").count("uavcv train") == run_count
    quick = ["QUICK=1", *settings, f"work/{table}.md"]
    assert expected_text in run(*quick)
    assert len(Path(f"work/{table}.md").read_text().splitlines()) == 3
    assert "uavcv" not in run(*quick)


def test_drone_yolo_scores_every_seed_on_whole_images_and_windows(fork_environment):
    save_yolo(Path("d"), {"train": 4, "val": 2})
    settings = ["DATA=d", "SEEDS=0 1", "SPLIT=--ratio 75,25 --group '^B..'"]
    commands = run_make(fork_environment, "drone-yolo", "-n", "nano", *settings)
    counts = {"uavcv split": 1, "uavcv train": 4, "yolo detect train": 2, "--seed 1": 2}
    counts |= {"--whole": 6, "--tile 640": 6, "--interval": 1}
    assert {text: commands.count(text) for text in counts} == counts


def test_orchard_survey_counts_visible_objects(fork_environment, oracle):
    _, visible_objects = simulate_flight("my flight", make_orchard(9), 1, 3)
    run = partial(
        run_make, fork_environment, "orchard-survey", "DATA=my flight", "HEIGHT=15", "DOUBT=1"
    )
    run(f"MODEL={oracle}")
    with Path("work/counts.csv").open() as file:
        assert sum(int(row["count"] or 0) for row in csv.DictReader(file)) == len(visible_objects)
    assert all(
        Path("work", name).exists() for name in ("report.html", "revisit.plan", "counts.png")
    )


def test_onboard_replay_runs_end_to_end(environment, oracle, color_table, smtp):
    _, visible_objects = simulate_flight("flight", make_orchard(18), 1, 2, gps_m=0.5, yaw_deg=1)
    save_shapes("area.geojson", shapely.box(-99, -99, 99, 99))
    with ArduCopter() as drone:
        settings = {
            "MODEL": oracle,
            "TABLE": color_table,
            "NOTIFY": smtp.get_url("duty"),
            "EVERY": 0,
            "LEAST_M2": 0,
        }
        settings |= {
            "AUTOPILOT": drone.connection,
            "AREA": Path("area.geojson").absolute(),
            "HEIGHT": 15,
        }
        variables = environment | {key: str(value) for key, value in settings.items()}
        subprocess.run(
            [ROOT / "examples/onboard/replay.sh", "flight"], env=variables, check=True, timeout=200
        )
    assert drone.missions and Path("work/report.html").exists()
    assert len([subject for subject in smtp.get_subjects("duty") if ": tree" in subject]) == len(
        visible_objects
    )
    assert read_tree("work/inbox/pictures") == read_tree("flight")
