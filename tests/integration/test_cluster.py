"""`--cluster`, on a Dask scheduler with two workers."""

import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.dng import save_dng
from tests.support.scenes import (
    make_class_map,
    make_scene,
    make_terrain,
    read_tree,
    render_class_map,
    save_classification_dataset,
    save_photo,
    save_raster,
    save_yolo,
)
from tests.support.servers import HOST, find_free_port, run_in_background


@pytest.fixture(scope="module")
def cluster(environment, tmp_path_factory):
    """The scheduler address and the worker processes."""
    port, popen_options = (
        find_free_port(),
        {"stderr": subprocess.DEVNULL, "cwd": tmp_path_factory.mktemp("dask")},
    )
    address, dashboard_flags = (
        f"tcp://{HOST}:{port}",
        f"--no-dashboard --dashboard-address {HOST}:0",
    )
    scheduler = f"dask scheduler --host {HOST} --port {port} {dashboard_flags}"
    worker = f"exec dask worker {address} --host {HOST} --nthreads 1 --no-nanny {dashboard_flags}"
    with ExitStack() as stack:
        _, *workers = [
            stack.enter_context(run_in_background(line, environment, **popen_options))
            for line in (scheduler, worker, worker)
        ]
        yield address, workers


def test_cluster_output_matches_local_output(
    uavcv, cluster, environment, color_table, classifier, backbone, upscaler, oracle
):
    """All commands share one test, because a cluster takes seconds to start."""
    address, workers = cluster
    save_raster("big.tif", render_class_map(make_class_map(2300, 1100, cell_size=200)), tiled=True)
    save_classification_dataset("species", 3)
    for index, size in enumerate([(420, 300), (333, 222), (450, 150), (64, 64)]):
        save_photo(f"photos/{index}.jpg", make_terrain(*size, index))
    save_dng("photos/raw.DNG", make_terrain(128, 96) / 255)
    save_yolo(Path("dataset"), {"train": 3})
    Path("photos/broken.png").write_text("no picture")
    for line in [
        "detect big.tif photos --conf 0.02 --tile 256",
        f"classify big.tif photos -m {color_table} -o out/",
        f"classify big.tif photos -m {classifier} --tile 200",
        "colorspace big.tif --to log,srgb --width 1500 -o out/",
        "colorspace photos --to xyz -o out/",
        "enhance big.tif --steps clahe,wb -o out/a.tif",
        f"enhance photos --steps esrgan,wb --weights {upscaler} -o out/",
        f"enhance photos/0.jpg --steps esrgan --weights {upscaler} -o out/a.png",
        "tile big.tif --size 700 -o out/",
        "tile dataset --size 64 -o out/",
        f"features species --backbone {backbone} --no-cache -o out/f.npz",
    ]:
        results = []
        for cluster_flag in ("", f"--cluster {address}"):
            result = uavcv(f"{line} {cluster_flag}", status=int("photos " in line))
            Path("out/.uavcv.journal").unlink(missing_ok=True)  # Its order is nondeterministic.
            results.append((result.stdout, sorted(result.stderr.splitlines()), read_tree("out")))
            shutil.rmtree("out", ignore_errors=True)
        assert results[0] == results[1], line

    for index in range(12):
        save_photo(f"many/{index:02}.png", make_scene(640, 480, [[index, 9, 99, 99]]))
    line = f"detect many -m {oracle} --tile 128"
    with run_in_background(
        f"uavcv {line} --cluster {address}", environment, stdout=subprocess.PIPE, text=True
    ) as process:
        first_line = process.stdout.readline()
        workers[0].kill()
        assert first_line + process.stdout.read() == uavcv(line).stdout and process.wait() == 0
