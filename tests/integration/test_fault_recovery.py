"""Full disks, killed processes and corrupt files give a correct result or a one-line error."""

import io
import os
import resource
import shlex
import shutil
import sqlite3
import struct
import subprocess
import zipfile
import zlib
from contextlib import closing
from pathlib import Path

import pytest
import shapely
from PIL import Image

from tests.conftest import CommandResult
from tests.support.dng import save_dng
from tests.support.flights import make_located_record, save_shapes
from tests.support.scenes import (
    make_scene,
    make_terrain,
    read_tree,
    save_photo,
    save_raster,
    to_json_lines,
    write_text,
)
from tests.support.servers import wait_until
from uavcv.core.cache import hash_file
from uavcv.core.errors import UavcvError
from uavcv.imagery.files import open_image
from uavcv.imagery.windows import Window

BOX = [[30, 20, 50, 44]]
ALERT = "alert found.geojsonl --rules rules.toml"


@pytest.fixture(autouse=True)
def inputs(use_temporary_directory, oracle):
    save_photo("in/a.jpg", make_terrain(96, 96))
    save_raster("a.tif", make_terrain(300, 300))
    trees = (make_located_record(9 * n, 0, 1, "tree", 0.9, f"{n:0200}.jpg") for n in range(99))
    write_text("found.geojsonl", to_json_lines(*trees))
    write_text("rules.toml", '[[rule]]\nname = "trees"\n')
    shutil.copy(oracle, "m.onnx")


@pytest.fixture
def run_shell(environment):
    """A function that runs a shell command line with a file size limit in bytes."""

    def run(line, max_file_size=resource.RLIM_INFINITY, **variables):
        process = subprocess.run(
            f"uavcv {line}",
            shell=True,
            capture_output=True,
            text=True,
            env=environment | {"PYTHONDONTWRITEBYTECODE": "1"} | variables,
            preexec_fn=lambda: resource.setrlimit(
                resource.RLIMIT_FSIZE, (max_file_size, max_file_size)
            ),
        )
        return CommandResult(process.returncode, process.stdout, process.stderr)

    return run


def corrupt_file(path, corrupt):
    Path(path).write_bytes(corrupt(Path(path).read_bytes()))


def truncate_half(content):
    return content[: len(content) // 2]


def overwrite_middle(content):
    middle = len(content) // 2
    return content[:middle] + b"\x7f" * 40 + content[middle + 40 :]


def list_temporary_files(directory="."):
    return sorted(Path(directory).rglob(".uavcv-*"))


@pytest.mark.parametrize(
    ("line", "max_file_size", "expected"),
    [
        ("colorspace a.tif --to xyz --compress -o out.tif", 20, ["out.tif", "File too large"]),
        ("colorspace a.tif --to xyz --compress -o out.tif", 70_000, ["out.tif", "File too large"]),
        ("export m.onnx --format openvino -o out/", 4000, ["cannot be written"]),
        (f"{ALERT} >/dev/null", 20_480, ["rules.sent", "cannot be written"]),
    ],
)
def test_full_disk_reports_one_line(run_shell, line, max_file_size, expected):
    result = run_shell(line, max_file_size)
    assert result.exit_status == 1 and result.has_message(*expected)
    assert not list_temporary_files() and not list(Path().glob("out*"))


def test_full_stdout_error_names_stdout(run_shell):
    assert run_shell("send in out >/dev/full").has_message("stdout", "No space")


@pytest.mark.parametrize("streams", ["<&- >&- 2>&-", "2>/dev/full"])
def test_command_succeeds_with_unwritable_standard_streams(run_shell, streams):
    assert (
        run_shell(
            f"plan revisit found.geojsonl --apart 900 --height 25 -o a.plan {streams}"
        ).exit_status
        == 0
    )
    assert Path("a.plan").exists()


def test_temporary_file_is_removed_only_after_its_process_dies(uavcv, environment):
    write_text("out/a.geojsonl", "old")
    command = shlex.split("uavcv filter -o out/a.geojsonl")
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE) as process:
        process.stdin.write(Path("found.geojsonl").read_bytes() * 30)
        process.stdin.flush()
        wait_until(list_temporary_files)
        uavcv("filter found.geojsonl -o out/b.geojsonl")
        process.kill()
    (temporary_path,) = list_temporary_files()
    assert Path("out/a.geojsonl").read_text() == "old"
    write_text(
        f"out/{temporary_path.stem}/images/a.png", "a dataset's temporary path is a directory"
    )
    write_text(
        foreign := Path(f"out/.uavcv-00000000{temporary_path.name[15:]}"), "another machine's"
    )
    uavcv("filter found.geojsonl -o out/a.geojsonl")
    assert list_temporary_files() == [foreign]


def test_uncreatable_output_directory_is_reported_once(run_detect):
    assert run_detect("in a.tif -o a.tif/out/", status=1).has_message(
        "a.tif/out", "not a directory"
    )


def test_auxiliary_inputs_are_not_overwritten(uavcv):
    save_shapes("area.geojson", shapely.box(-9, -9, 999, 9))
    line = "plan revisit found.geojsonl --height 20 --within area.geojson -o area.geojson"
    assert uavcv(line, status=2).has_message("also an input")
    objects = to_json_lines(make_located_record(0, 0, 1, "tree", 0.9, "in/a.jpg"))
    assert "also an input" in uavcv("assess --grid 9 --heatmap in/a.jpg", objects, status=2).stderr


def test_symlink_loop_output_is_overwritten(uavcv):
    Path("out.csv").symlink_to("out.csv")
    uavcv("filter found.geojsonl -o out.csv")


def test_plots_are_deterministic_without_home_directory(run_shell, uavcv):
    line = "assess found.geojsonl --grid 400 --heatmap"
    no_home_variables = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME"), "/dev/null")
    assert "atplotlib" not in run_shell(f"{line} a.svg", **no_home_variables).stderr
    uavcv(f"{line} b.svg")
    assert Path("a.svg").read_bytes() == Path("b.svg").read_bytes()


def make_png(width, height, depth=8):
    header = struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(bytes(999)), b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


def make_jpeg(width, height):
    Image.new("RGB", (16, 16)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue().replace(b"\x08\0\x10\0\x10", struct.pack(">BHH", 8, height, width))


def make_tiff(image_size, bands=3, extra_tags=()):
    tags = {
        256: image_size,
        257: image_size,
        258: 8,
        259: 8,
        262: 2,
        273: 200,
        277: bands,
        278: image_size,
        279: 20,
    }
    entries = [
        struct.pack("<HHII", tag, 4, 1, value) for tag, value in (tags | dict(extra_tags)).items()
    ]
    start = b"II*\0\x08\0\0\0" + struct.pack("<H", len(entries)) + b"".join(entries)
    return start.ljust(200, b"\0") + zlib.compress(bytes(999)).ljust(20)


INVALID_IMAGES = {
    "empty.jpg": (b"", "it is empty"),
    "noise.mp4": (b"noise" * 99, "a video: Invalid data"),
    "vast.png": (make_png(2**31 - 1, 2**31 - 1), "500 MP"),
    "vast.jpg": (make_jpeg(65_000, 65_000), "500 MP"),
    "hollow.jpg": (make_jpeg(20_000, 20_000), "too small"),
    "hollow.png": (make_png(900_000, 900_000, 16), "cannot be read"),
    "hollow.tif": (make_tiff(900_000), "cannot be read"),
    "bands.tif": (make_tiff(5000, 60_000), "too small"),
    "blocks.tif": (make_tiff(100, extra_tags={322: 40_000, 323: 40_000}), "too small"),
}


@pytest.mark.parametrize("name", INVALID_IMAGES)
def test_image_without_pixel_data_is_rejected_early(run_detect, name):
    content, expected = INVALID_IMAGES[name]
    Path(name).write_bytes(content)
    assert run_detect(name, status=1).has_message(name, expected)


def test_corrupt_block_offsets_are_not_read_as_nodata(run_detect):
    corrupt_file("a.tif", lambda content: content.replace(b"\x11\x01\x04\0", b"\x11\x01\x02\0", 1))
    assert run_detect("a.tif", status=1).has_message("a.tif")


def test_raster_rejects_reads_after_read_error():
    """After a failure, GDAL's threads race and can return a block that was never read."""
    save_raster("a.tif", make_terrain(64, 640))
    Path("a.tif").write_bytes(Path("a.tif").read_bytes()[:20000])
    intact_window, truncated_window = Window(0, 0, 64, 64), Window(0, 128, 64, 192)
    with open_image(Path("a.tif")) as image:
        assert (image.read(intact_window).rgb == make_terrain(64, 640)[:64]).all()
        for window in (truncated_window, intact_window):
            with pytest.raises(UavcvError, match=r"a\.tif"):
                image.read(window)


def test_raw_file_without_pixel_offsets_is_reported(uavcv):
    save_dng("a.dng", make_scene(128, 96, BOX) / 255)
    corrupt_file("a.dng", lambda content: content.replace(b"\x11\x01\x04\0", b"\x11\x77\x04\0"))
    assert "a.dng: cannot be read as camera RAW: it is" in uavcv("info a.dng", status=1).stderr


def test_jpeg_with_missing_scan_data_is_rejected(run_detect):
    corrupt_file("in/a.jpg", lambda content: truncate_half(content) + b"\xff\xd9")
    assert run_detect("in", status=1).has_message("in/a.jpg", "damaged")


def test_failed_preview_is_reported(uavcv):
    corrupt_file("in/a.jpg", truncate_half)
    assert uavcv("send in out --previews 64").has_message("in/a.jpg", "no preview")


def test_corrupt_export_is_rejected(run_shell, uavcv):
    run_shell("export m.onnx --format openvino -o m/")
    corruptions = {
        "model.bin": overwrite_middle,
        "model.xml": truncate_half,
        "metadata.yaml": lambda _: b"",
    }
    for name, corrupt in corruptions.items():
        shutil.copytree("m", "copy", dirs_exist_ok=True)
        corrupt_file(f"copy/{name}", corrupt)
        assert uavcv("detect in -m copy", status=1).has_message("copy", name, "damaged")


@pytest.mark.parametrize(
    ("corrupt", "expected"), [(truncate_half, "truncated"), (overwrite_middle, "damaged")]
)
@pytest.mark.parametrize(
    "line", ["detect in -m m.pt", "enhance in --steps esrgan --weights m.pt -o o/", "lct info m.pt"]
)
def test_corrupt_weights_are_rejected(uavcv, line, corrupt, expected):
    with zipfile.ZipFile("m.pt", "w") as archive:
        archive.writestr("data", bytes(9999))
    corrupt_file("m.pt", corrupt)
    assert uavcv(line, status=1).has_message("m.pt", expected)


@pytest.mark.parametrize("text", ["", "[]", '{"version": 1, "files": {"a.geojsonl": 1}}'])
def test_force_overwrites_corrupt_manifest(run_detect, text):
    write_text("out/.uavcv.json", text)
    assert run_detect("in -o out/", status=1).has_message("out/.uavcv.json", "damaged")
    assert run_detect("in -o out/ --force").has_message("out/.uavcv.json", "damaged")
    write_text("out/.uavcv.journal", "\0\0\0}}\n")
    assert not run_detect("in -o out/").stderr


def test_corrupt_alert_database_is_reported_and_preserved(uavcv):
    uavcv(ALERT)
    corrupt_file("rules.sent", lambda content: content[:4096] + b"\x7f" * (len(content) - 4096))
    before = Path("rules.sent").read_bytes()
    assert uavcv(ALERT, status=1).has_message("rules.sent", "damaged")
    assert Path("rules.sent").read_bytes() == before


def test_send_works_without_state_database(run_shell):
    cache = {"XDG_CACHE_HOME": str(Path("cache").absolute())}
    for index in range(60):
        write_text(f"spool/{index:0200}.txt", "text")
    assert run_shell("send spool out", 16_384, **cache).has_message(".sqlite", "not recorded")
    assert read_tree("out") == read_tree("spool")
    (database_path,) = Path("cache").rglob("*.sqlite")
    database_path.write_text("damaged" * 99)
    assert run_shell("send spool out", **cache) == CommandResult(0, "", "")
    with closing(sqlite3.connect(database_path)) as database:
        assert database.execute("SELECT count(*) FROM sent").fetchone() == (60,)
    assert run_shell("send in out", XDG_CACHE_HOME=os.devnull).stdout == "out/a.jpg\n"


def test_corrupt_cached_upscaler_is_ignored(uavcv, environment):
    """The weights are read instead. They are invalid, since valid ones take seconds to convert."""
    write_text(weights := Path("m.pth"), "PK")
    write_text(
        Path(environment["XDG_CACHE_HOME"], f"uavcv/upscalers-2/{hash_file(weights)}.npz"), "noise"
    )
    result = uavcv("enhance in --steps esrgan --weights m.pth -o out/", status=1)
    assert result.has_message("m.pth: cannot be read as weights: it is truncated")
