"""Conventions of all commands: inputs, outputs, exit statuses, pipes and side effects."""

import json
import os
import pty
import resource
import shlex
import signal
import subprocess
import sys
import termios
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from tests.support.scenes import make_record, make_scene, save_photo, save_raster, to_json_lines

BOX = [[30, 20, 50, 44]]


def save_photos(*names):
    for name in names:
        save_photo(name, make_scene(96, 96, BOX))


def list_files(directory="."):
    return sorted(str(path) for path in Path(directory).rglob("*") if path.is_file())


@pytest.fixture
def start_detect(environment, oracle):
    """A function that starts `detect` on paths from stdin."""
    processes = []

    def start_process(*options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = ["uavcv", "detect", "-", "-m", oracle, *options]
        processes.append(subprocess.Popen(command, env=environment, text=True, bufsize=1, **pipes))
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()


def test_directory_scan_is_recursive_sorted_and_images_only(run_detect):
    save_photos("in/b.PNG", "in/a/é z.jpg", "in/.hidden/c.png", "in/._d.png")
    Path("in/notes.txt").touch()
    Path("in/loop").symlink_to(".")
    assert [c["image"] for c in run_detect("in").metadata_records] == ["in/a/é z.jpg", "in/b.PNG"]
    stdin_result = run_detect("-", stdin="\ufeffin/b.PNG\r\n\n./in/a/é z.jpg")
    assert [c["image"] for c in stdin_result.metadata_records] == ["in/b.PNG", "./in/a/é z.jpg"]
    assert run_detect("-").stdout == ""


def test_undecodable_file_name_fails_only_that_image(run_detect):
    save_photos(os.fsdecode(b"in/a\xff.png"), "in/b.png")
    assert run_detect("in", status=1).boxes == BOX


def test_live_pipe_streams_results_per_image(start_detect):
    save_photos("a.png", "b.png")
    process = start_detect()
    for name in ("a.png", "b.png"):
        process.stdin.write(f"{name}\n")
        records = [json.loads(process.stdout.readline())["properties"] for _ in range(2)]
        assert (records[0]["box"], records[1]["image"]) == (BOX[0], name)
    process.stdin.close()
    assert process.wait() == 0


def test_closed_pipe_exits_silently(start_detect):
    save_photos("a.png")
    process = start_detect()
    process.stdout.close()
    process.stdin.write("a.png\n")
    assert (process.wait(), process.stderr.read()) == (141, "")


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_exits_silently_and_keeps_existing_output(start_detect, signal_number):
    Path("out.geojson").write_text("old")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background shell ignores it.
    process = start_detect("-o", "out.geojson")
    process.stdin.write("absent.png\n")
    process.stderr.readline()
    process.send_signal(signal_number)
    assert (process.wait(), process.stderr.read()) == (128 + signal_number, "")
    assert (list_files(), Path("out.geojson").read_text()) == (["out.geojson"], "old")


def test_failed_image_writes_other_results_to_partial_file(run_detect, uavcv):
    save_photos("a.png", "c.png")
    Path("b.png").write_text("broken")
    assert run_detect("a.png b.png c.png -q -o out.geojson", status=1).has_message("b.png")
    assert not Path("out.geojson").exists()
    assert uavcv("filter out.geojson.partial").boxes == BOX * 2
    run_detect("a.png -o out.geojson")
    assert list_files() == ["a.png", "b.png", "c.png", "out.geojson"]


@pytest.mark.parametrize("name", ["geojson", "csv", "gpkg", "kml", "png", "tif"])
def test_full_disk_leaves_no_output(run_detect, environment, name):
    boxes = [[x, y, x + 9, y + 9] for x in range(0, 590, 17) for y in range(0, 590, 19)]
    stream_text = run_detect(save_raster("a.tif", make_scene(600, 600, boxes))).stdout
    process = subprocess.run(
        ["uavcv", "draw" if name in ("png", "tif") else "filter", "-o", f"out.{name}"],
        input=stream_text,
        capture_output=True,
        text=True,
        env=environment,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000)),
    )
    assert (process.returncode, list_files()) == (1, ["a.tif"])
    assert process.stderr.splitlines()[-1].startswith(f"uavcv: out.{name}: cannot be written")


def test_input_is_never_overwritten(uavcv, environment):
    save_photos("a.png")
    Path("a.geojsonl").write_text(stream := to_json_lines(make_record("a.png", BOX[0])))
    before = Path("a.png").read_bytes()
    assert uavcv("filter a.geojsonl -o ./a.geojsonl", status=2).has_message("input")
    redirected = "uavcv filter -o a.geojsonl < a.geojsonl"
    assert subprocess.run(redirected, shell=True, env=environment).returncode == 2
    assert uavcv("draw -o a.png", stream, 2).has_message("input")
    assert uavcv("draw -o ./ --force", stream, 1).has_message("input")
    assert Path("a.png").read_bytes() == before


def test_output_directory_mirrors_inputs_skips_current_and_protects_edits(run_detect, uavcv):
    save_photos("in/a/DJI_1.JPG", "in/a/DJI_1.png", "in/b/DJI_1.JPG")
    names = ["out/a/DJI_1.JPG.geojsonl", "out/a/DJI_1.png.geojsonl", "out/b/DJI_1.geojsonl"]
    assert run_detect("in -o out/").stdout.splitlines() == names
    assert list_files("out") == ["out/.uavcv.json", *names]
    assert uavcv("filter out").boxes == BOX * 3

    def get_inodes():
        return [Path(name).stat().st_ino for name in names]

    before = get_inodes()
    save_photos("in/b/DJI_1.JPG")
    assert run_detect("in -o out/").stdout.splitlines() == names
    assert [a == b for a, b in zip(before, get_inodes(), strict=True)] == [True, True, False]
    Path(names[0]).write_text("mine")
    assert run_detect("in -o out/ --conf 0.95", status=1).has_message(names[0], "--force")
    assert (Path(names[0]).read_text(), uavcv(f"filter {names[2]}").boxes) == ("mine", [])
    run_detect("in -o out/ --force")
    assert uavcv("filter out").boxes == BOX * 3


def test_killed_run_resumes(start_detect, run_detect):
    save_photos("a.png", "b.png")
    process = start_detect("-o", "out/")
    process.stdin.write("a.png\n")
    assert process.stdout.readline() == "out/a.geojsonl\n"
    process.kill()
    process.wait()
    assert not Path("out/.uavcv.json").exists()
    run_detect("a.png b.png -o out/")
    assert list_files("out") == ["out/.uavcv.json", "out/a.geojsonl", "out/b.geojsonl"]


def test_output_directory_is_excluded_from_input_scan(run_detect):
    save_photos("in/a.png", "in/out/old.png")
    assert run_detect("in -o in/out/").stdout == "in/out/a.geojsonl\n"


def test_output_is_independent_of_job_count(uavcv, shared_directory):
    line = f"detect {shared_directory}/data/neon-trees-voc/val --tile 192 --conf 0.05"
    serial, parallel = (uavcv(f"{line} -j {jobs}") for jobs in (1, 3))
    assert len(serial.objects) > 100
    assert serial.stdout == parallel.stdout


@pytest.mark.parametrize(
    "line",
    [
        "detct a.png",
        "detect",
        "detect a.png --conf 2",
        "detect a.png --conf nan",
        "detect a.png --gsd fine",
        "detect a.png --bands 1,2",
        "detect a.png -o out.txt",
        "detect a.png --tile 64 --overlap 60",
        "filter --rename x",
        "train detector d -o m.pt",
        "train detector d -o m.onnx --set speed=9",
    ],
)
def test_usage_error_exits_with_status_2(uavcv, line):
    assert uavcv(line, status=2).has_message("uavcv: ")


def test_invalid_model_reports_one_line_unless_debug(uavcv):
    Path("m.onnx").write_text("not a model")
    assert uavcv("detect a.png -m m.onnx", status=1).has_message("m.onnx")
    assert uavcv("detect a.png -m gone.pt", status=1).has_message("gone.pt", "No such file")
    assert "Traceback" in uavcv("detect a.png -m m.onnx --debug", status=1).stderr
    assert uavcv("detect a.png --device cuda", status=1).has_message("no CUDA device")


def test_cache_is_the_only_side_effect_and_is_optional(uavcv):
    save_photos("a.png")
    home = {"HOME": str(Path("home").absolute()), "XDG_CACHE_HOME": ""}
    expected = uavcv("detect a.png", **home).stdout
    (cached,) = set(list_files()) - {"a.png"}
    assert cached.startswith("home/.cache/uavcv/")
    Path(cached).write_text("damaged")
    assert uavcv("detect a.png", **home).stdout == expected
    assert uavcv("detect a.png", XDG_CACHE_HOME=str(Path("a.png").absolute())).stdout == expected


def test_base_install_runs_without_pytorch_and_names_missing_extra(environment):
    save_photos("a.png")
    Path("m.pt").touch()
    script = (
        "import sys; sys.modules.update(torch=None, ultralytics=None); from uavcv.cli import run;"
        "print(run(['detect', 'a.png', '-o', 'a.geojson']), run(['detect', 'a.png', '-m', 'm.pt']),"
        " sys.modules['openvino_telemetry'])"
    )
    process = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert process.stdout == "0 1 None\n"
    assert f"{shlex.quote(sys.executable)} -m pip install 'uavcv[ml]'" in process.stderr


@pytest.mark.parametrize(("quiet", "is_shown"), [([], True), (["-q"], False)])
def test_progress_bar_shows_on_terminal(environment, oracle, quiet, is_shown):
    save_photo("a.png", np.random.default_rng(0).integers(0, 60, (1800, 1800, 3), dtype="uint8"))
    master_fd, slave_fd = pty.openpty()
    termios.tcsetwinsize(slave_fd, (24, 100))
    command = ["uavcv", "detect", ".", "-m", oracle, "-o", "out.geojson", *quiet]
    subprocess.run(command, stderr=slave_fd, env=environment, check=True)
    os.close(slave_fd)
    text = b""
    with suppress(OSError):
        text = os.read(master_fd, 10_000)
    assert (b"windows" in text) == is_shown


def test_imports_set_no_environment_variables_after_threads_start(environment):
    """A concurrent `setenv` can reallocate the environment while GDAL reads it, and crash."""
    script = """
import os, sys
from uavcv.core.jobs import VARIABLES_SET_ON_IMPORT, map_ordered
import numpy
list(map_ordered(abs, [1], 1))
initial_names = {*os.environ, *VARIABLES_SET_ON_IMPORT}
import contourpy, cv2, pyogrio, pyproj, rasterio.features, rawpy, shapely, threadpoolctl
print(*os.environ.keys() - initial_names)
"""
    assert not subprocess.check_output([sys.executable, "-c", script], env=environment).strip()
