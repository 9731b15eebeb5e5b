import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image as PilImage
from threadpoolctl import threadpool_info, threadpool_limits

from uavcv.core.runtime import limit_blas_threads
from uavcv.imagery.files import open_image

# Prints the global state that its first argument changes. Dependencies load before the snapshot.
_STATE_SCRIPT = """
import csv, gc, logging, os, pkgutil, signal, sys, warnings
from importlib import import_module
import apprise, av, cv2, fsspec, matplotlib.figure, numpy, paramiko, pyogrio, pyproj, rasterio
import requests, scipy.optimize, scipy.spatial, shapely, threadpoolctl
from PIL import Image
from uavcv.models.engines import import_openvino

import_openvino()
blas_pools = threadpoolctl.ThreadpoolController()
loggers = [logging.root, *map(logging.getLogger, list(logging.root.manager.loggerDict))]

def is_checked(variable):  # pymavlink has no other way to select its protocol version.
    return "TELEMETRY" not in variable and not variable.startswith("MAVLINK")

def get_state():
    return {
        **{f"${name}": value for name, value in os.environ.items() if is_checked(name)},
        **{
            f"logger {it.name}": (it.level, it.disabled, [*it.handlers], [*it.filters])
            for it in loggers
        },
        "warnings": (list(warnings.filters), warnings.showwarning),
        "logging.disable": logging.root.manager.disable,
        "csv": csv.field_size_limit(),
        "gc": gc.get_threshold(),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "pillow": Image.MAX_IMAGE_PIXELS,
        "opencv": cv2.getNumThreads(),
        "blas": [pool["num_threads"] for pool in blas_pools.info()],
        "audit hooks": len(audit_hooks),
    }

sys.addaudithook = (audit_hooks := []).append
before = get_state()
exec(sys.argv[1])
after = get_state()
print(*sorted(key for key in before | after if before.get(key) != after.get(key)), sep=", ")
"""
# PyTorch, Ultralytics and Dask change global state themselves when they are imported.
_IMPORT_ALL = """
import uavcv
excluded = {"nn", "training", "torch_estimators", "cluster", "__main__"}
for module in pkgutil.walk_packages(uavcv.__path__, "uavcv."):
    if excluded.isdisjoint(module.name.split(".")):
        import_module(module.name)
"""
_DETECT = """
from uavcv.detect.detector import Detector, Settings
from uavcv.models.network import Network
results = list(Detector(Network.open(jobs=2), Settings(), jobs=2).run(["a.jpg", "a.tif"]))
assert [result.error for result in results] == [None, None]
"""


@pytest.mark.parametrize("code", [_IMPORT_ALL, _DETECT], ids=["import", "detect"])
def test_library_changes_no_global_state(code, environment):
    PilImage.new("RGB", (64, 64), "green").save("a.jpg")
    tifffile.imwrite("a.tif", np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8))
    variables = {name: environment[name] for name in ("PATH", "PYTHONPATH", "XDG_CACHE_HOME")}
    result = subprocess.run(
        [sys.executable, "-c", _STATE_SCRIPT, code], env=variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.strip() == ""


def test_library_replaces_a_file_that_it_has_read():
    PilImage.new("RGB", (8, 8)).save(path := Path("a.png"))
    script = """
from pathlib import Path
from uavcv.core.output import write_atomically
from uavcv.imagery.files import open_image
open_image(Path("a.png")).preload()
with write_atomically(Path("a.png")) as temporary_path:
    temporary_path.write_text("replaced")
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert path.read_text() == "replaced"


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.bmp", "a.tif"])
def test_image_above_pillow_limit_opens_without_warnings(name, monkeypatch):
    PilImage.new("RGB", (64, 64)).save(name)
    monkeypatch.setattr(PilImage, "MAX_IMAGE_PIXELS", 100)
    with warnings.catch_warnings(action="error"), open_image(Path(name)) as image:
        assert image.read(image.bounds).rgb.shape == (64, 64, 3)
    assert PilImage.MAX_IMAGE_PIXELS == 100


def test_overlapping_limits_are_restored_by_the_last_exit():
    def get_thread_counts():
        return [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]

    with threadpool_limits(2, "blas"):
        expected = get_thread_counts()
        (first := limit_blas_threads()).__enter__()
        with limit_blas_threads():
            first.__exit__(None, None, None)
            assert 1 in get_thread_counts()
        assert get_thread_counts() == expected
