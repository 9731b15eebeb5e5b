"""Camera RAW, on synthetic DNGs and real files, against known values and rawpy."""

import os
import re
import struct
from pathlib import Path

import cv2
import numpy as np
import pytest
import rawpy
import tifffile
from PIL import Image, ImageOps

from tests.support.dng import BAYER, X_TRANS, pack_gain_map, pack_opcode, pack_warp, save_dng
from tests.support.scenes import (
    compute_psnr,
    make_record,
    make_scene,
    make_terrain,
    read_tree,
    save_photo,
    save_voc,
    to_json_lines,
    write_text,
)

GRAY = np.full((96, 128, 3), 0.3)
PATTERNS = {"RGGB": BAYER, "GBRG": ((1, 2), (0, 1)), "X-Trans": X_TRANS, "linear": None}


@pytest.fixture
def develop_raw(uavcv):
    def run_colorspace(path, options=""):
        uavcv(f"colorspace {path} --to linear {options} -o developed.tif")
        return tifffile.imread("developed.tif") / 65535

    return run_colorspace


def make_marker_image(x, y, side=4):
    linear = GRAY.copy()
    linear[y - side // 2 : y + side // 2, x - side // 2 : x + side // 2] = 0.9
    return linear


def find_marker_center(linear):
    weights = (linear[..., 1] - np.median(linear[..., 1]) - 0.05).clip(0)
    return [
        (weights * (axis + 0.5)).sum() / weights.sum() for axis in np.indices(weights.shape)[::-1]
    ]


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("options", ["", "--ahd", "--width 300", "--width 200", "--short-edge 12"])
def test_development_recovers_input_colors(develop_raw, pattern, options):
    linear = np.broadcast_to([0.5, 0.2, 0.05], (516, 516, 3))  # LibRaw takes no smaller X-Trans.
    result = develop_raw(save_dng("a.dng", linear, pattern=PATTERNS[pattern]), options)
    assert np.abs(result[4:-4, 4:-4] - linear[0, 0]).max() < 0.002


@pytest.mark.parametrize("options", ["", "--ahd", "--width 32"])
@pytest.mark.parametrize("stage", [2, 3])
def test_gain_map_corrects_shading(uavcv, develop_raw, stage, options):
    def compute_falloff(rows, columns):
        y, x = np.meshgrid(rows - 0.5, columns - 0.5, indexing="ij")
        return 1 - (x**2 + y**2)[..., None] * [1.0, 0.7, 0.5]

    shading = compute_falloff((np.arange(96) + 0.5) / 96, (np.arange(128) + 0.5) / 128)
    gains = 1 / compute_falloff(np.linspace(0, 1, 25), np.linspace(0, 1, 33))
    by_site = [
        pack_gain_map(gains[..., [c]], (128, 96), site, 2) for site, c in np.ndenumerate(BAYER)
    ]
    save_dng(
        "a.dng",
        GRAY,
        shading,
        opcodes={stage: by_site if stage == 2 else [pack_gain_map(gains, (128, 96))]},
    )
    errors = np.abs(develop_raw("a.dng", options) / 0.3 - 1)
    assert (errors[1:-1, 1:-1] if options else errors).max() < 0.01


def test_radial_vignette_is_corrected(develop_raw):
    y, x = np.indices((96, 128)) + 0.5
    shading = 1 / (1 + 0.8 * ((x - 64) ** 2 + (y - 48) ** 2) / 80**2)
    vignette_opcode = pack_opcode(3, struct.pack(">7d", 0.8, 0, 0, 0, 0, 0.5, 0.5))
    assert (
        np.abs(
            develop_raw(save_dng("a.dng", GRAY, shading[..., None], opcodes={3: [vignette_opcode]}))
            - 0.3
        ).max()
        < 0.005
    )


def test_unsupported_opcodes_are_rejected_or_reported(uavcv):
    save_dng("b.dng", GRAY, opcodes={3: [pack_opcode(2, bytes(52), flags=0)]})
    assert uavcv("colorspace b.dng --to log -o b.tif", status=1).has_message("b.dng", "WarpFisheye")
    save_dng(
        "a.dng",
        GRAY,
        opcodes={1: [pack_opcode(4, bytes(8), flags=0)], 3: [pack_opcode(2, bytes(52))]},
    )
    assert uavcv("colorspace a.dng --to log -o a.tif").has_message(
        "a.dng", "FixBadPixelsConstant", "WarpFisheye"
    )


@pytest.mark.parametrize("planes", [1, 3])
@pytest.mark.parametrize("reduction", [1, 2])
def test_warp_moves_marker_to_expected_position(develop_raw, planes, reduction):
    # The marker is 40 px right of the center, and the corner is 80 px from it: r = 0.5 x 1.05.
    save_dng(
        "a.dng",
        make_marker_image(64 + 42, 48),
        opcodes={3: [pack_warp(*[(1, 0.2, 0, 0, 0, 0)] * planes)]},
    )
    assert np.allclose(
        np.multiply(
            find_marker_center(develop_raw("a.dng", f"--width {128 // reduction}")), reduction
        ),
        (104, 48),
        atol=0.15,
    )
    assert b'DewarpFlag="1"' in Path("developed.tif").read_bytes()


def test_large_warp_has_no_block_artifacts(develop_raw):
    y, x = np.indices((1100, 1600)) + 0.5
    save_dng(
        "a.dng",
        np.dstack([x / 4000 + 0.1, y / 4000 + 0.1, x * 0 + 0.2]),
        opcodes={3: [pack_warp((0.9, 0.05, 0, 0, 0, 0))]},
    )
    factor = 0.9 + 0.05 * ((x - 800) ** 2 + (y - 550) ** 2) / (800**2 + 550**2)
    expected = np.dstack([800 + (x - 800) * factor, 550 + (y - 550) * factor])
    assert np.abs((develop_raw("a.dng")[..., :2] - 0.1) * 4000 - expected).max() < 1


def test_exposure_is_independent_of_content(develop_raw):
    patched = GRAY / 3
    patched[:30, :30] = 0.8
    levels = [
        develop_raw(save_dng(f"{n}.dng", linear))[60, 90]
        for n, linear in enumerate((GRAY / 3, patched, GRAY / 1.5))
    ]
    assert (levels[0] == levels[1]).all() and np.allclose(levels[2], 2 * levels[0], rtol=0.002)
    assert np.allclose(develop_raw("0.dng", "--exposure 1")[60, 90], levels[2], rtol=0.002)
    assert np.allclose(develop_raw("0.dng", "--preset paper")[60, 90], 1, atol=0.005)


@pytest.mark.parametrize("margin", [0, 6, 7])
@pytest.mark.parametrize(("options", "reduction"), [("", 1), ("--width 50", 2)])
def test_default_crop_is_applied(uavcv, develop_raw, margin, options, reduction):
    tint = [1, 0.6, 0.3]
    result = develop_raw(
        save_dng("a.dng", make_marker_image(65, 47) * tint, crop=(15, 7, 100, 80), margin=margin),
        options,
    )
    assert result.shape == (80 // reduction, 100 // reduction, 3)
    assert np.allclose(np.multiply(find_marker_center(result), reduction), (50, 40), atol=0.1)
    assert np.allclose(result[5, 5], np.multiply(0.3, tint), atol=0.002)
    assert [uavcv("info a.dng --json").json[key] for key in ("width", "height", "color_space")] == [
        100,
        80,
        "raw",
    ]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_raw_orientation_is_applied(develop_raw, orientation):
    save_dng("a.dng", linear := make_marker_image(30, 20), tags=[(274, "H", 1, orientation)])
    image = Image.fromarray((linear * 255).astype("u1"))
    image.getexif()[274] = orientation
    displayed = np.asarray(ImageOps.exif_transpose(image)) / 255
    for reduction in (1, 2):
        result = develop_raw("a.dng", f"--width {displayed.shape[1] // reduction}")
        assert np.allclose(
            np.multiply(find_marker_center(result), reduction),
            find_marker_center(displayed),
            atol=0.1,
        )


@pytest.mark.parametrize("margin", [0, 7])
def test_memory_mapped_mosaic_matches_libraw(develop_raw, margin):
    linear = make_terrain(128, 96) / 400
    save_dng("plain.dng", linear, margin=margin, rowsperstrip=8)
    save_dng("swapped.dng", linear, margin=margin, byteorder=">")
    assert (develop_raw("plain.dng") == develop_raw("swapped.dng")).all()


def test_demosaic_psnr_matches_libraw(develop_raw, shared_directory):
    photo = Image.open(shared_directory / "data/flight-brighton-dji/images/DJI_0025.JPG").crop(
        (2000, 500, 2600, 1100)
    )
    save_dng("a.dng", linear := (np.asarray(photo) / 255) ** 2.2 / 2)
    assert (
        compute_psnr(develop_raw("a.dng"), linear)
        > compute_psnr(develop_raw("a.dng", "--ahd"), linear) - 0.5
    )


def test_saturated_pixels_are_white(develop_raw):
    assert develop_raw(save_dng("a.dng", GRAY * 9), "--width 32").min() > 0.999


def develop_with_rawpy(path, **options):
    with rawpy.imread(str(path)) as raw:
        return raw.postprocess(gamma=(1, 1), output_bps=16, use_camera_wb=True, **options)


@pytest.mark.parametrize(("exposure", "clip_fraction"), [("auto", 1e-5), ("auto:1%", 0.01)])
def test_auto_exposure_log_image_matches_rawpy(uavcv, exposure, clip_fraction):
    save_dng("a.dng", cv2.resize(make_terrain(400, 300) / 255, (1200, 900)) ** 2.2 * 0.4 + 0.01)
    small = cv2.resize(
        develop_with_rawpy("a.dng", auto_bright_thr=clip_fraction),
        (200, 150),
        interpolation=cv2.INTER_AREA,
    )
    uavcv(f"colorspace a.dng --to log --exposure {exposure} --width 200 -o a.tif")
    assert (
        compute_psnr(
            tifffile.imread("a.tif") / 65535, np.log(np.maximum(small, 1.0)) / np.log(65535)
        )
        > 48
    )


@pytest.mark.parametrize("name", ["colorchart.dng", "RAW_KODAK_DC50_é.KDC"])
def test_real_raw_files_match_libraw(develop_raw, shared_directory, name):
    reference = (
        develop_with_rawpy(
            path := shared_directory / "data/camera-raw" / name,
            no_auto_bright=True,
            adjust_maximum_thr=0,
        )
        / 65535
    )
    assert (
        compute_psnr(develop_raw(path, "--ahd"), reference) > 70
        and compute_psnr(develop_raw(path), reference) > 45
    )
    small = develop_raw(path, "--width 200")
    assert (
        compute_psnr(small, cv2.resize(reference, small.shape[1::-1], interpolation=cv2.INTER_AREA))
        > 55
    )


def test_camera_metadata_survives_resizing_and_upscaling(uavcv, upscaler):
    save_dng("a.dng", GRAY)
    uavcv("colorspace a.dng --to log --width 64 -o small.tif")
    uavcv(f"enhance small.tif --steps esrgan --weights {upscaler} -o large.png")
    raw, small, large = uavcv("info a.dng small.tif large.png --json").features
    box, scales = np.array([100, 10, 116, 26]), {"a.dng": 1, "small.tif": 0.5, "large.png": 2}
    stream = to_json_lines(
        *(make_record(name, (box * scale).tolist()) for name, scale in scales.items())
    )
    rings = np.array([f["geometry"]["coordinates"] for f in uavcv("locate", stream).features])
    assert len(rings) == 3 and np.ptp(rings, axis=0).max() < 1e-7  # In degrees: a centimeter.
    for info, scale in ((small, 0.5), (large, 2)):
        assert info["camera"] == raw["camera"] | {"focal_px": 200 * scale}
        assert info["gsd_m"] * info["width"] == pytest.approx(raw["gsd_m"] * 128)
    assert (
        "2020-01-01;400.000000,404.000000,-4.000000,8.000000,-0.2,0.1"
        in Image.open("large.png").info["xmp"].decode()
    )


def test_commands_accept_raw_input(uavcv, run_detect):
    save_dng(
        "d/a.DNG", make_scene(128, 96, [[40, 20, 70, 50]], (0.05,) * 3, (0.8, 0.02, 0.02), "f4")
    )
    save_photo("d/a.JPG", make_scene(128, 96, [[40, 20, 70, 50]]))
    save_photo("d/b/a.JPG", make_scene(128, 96, []))
    assert run_detect("d -o found/").stdout.split() == [
        f"found/{n}.geojsonl" for n in ("a.DNG", "a.JPG", "b/a")
    ]
    assert len(uavcv("colorspace d --to log -o log/").stdout.split()) == 3
    box = max(
        (result := run_detect("d/a.DNG")).objects, key=lambda detection: detection["area_px"]
    )["box"]
    assert np.allclose(box, [40, 20, 70, 50], atol=2)
    uavcv("draw --max-size 64 -o drawn.png", result.stdout)
    assert len(uavcv("tile d/a.DNG --size 64 --format jpg -o tiles/").stdout.split()) == 4
    assert Image.open(uavcv("enhance d/a.DNG --steps clahe -o e.jpg").stdout.strip()).size == (
        128,
        96,
    )


def test_same_stem_inputs_give_distinct_stable_outputs(uavcv, run_detect):
    save_dng("d/a/DJI_0001.DNG", GRAY)
    for directory, x in (("a", 10), ("b", 60)):
        save_photo(f"d/{directory}/DJI_0001.JPG", make_scene(128, 96, [[x, 20, x + 30, 50]]))
    for run, line in ((run_detect, "d -o found/"), (uavcv, "colorspace d --to log -o log/")):
        paths, directory = run(line).stdout.split(), line.split()[-1]
        before = read_tree(directory), [Path(path).stat().st_mtime_ns for path in paths]
        assert len({Path(path).read_bytes() for path in paths}) == 3
        run(line)
        assert (read_tree(directory), [Path(path).stat().st_mtime_ns for path in paths]) == before


@pytest.mark.parametrize("label_format", ["voc", "yolo"])
def test_jpeg_labels_apply_to_paired_raw(uavcv, label_format):
    for name, (width, height) in {
        "same": (128, 96),
        "half": (64, 48),
        "wide": (128, 72),
        "near": (124, 93),
    }.items():
        save_photo(f"d/images/{name}.JPG", make_scene(width, height, []))
        save_dng(f"d/images/{name}.DNG", GRAY)
        if label_format == "voc":
            save_voc(f"d/annotations/{name}.xml", [[0, 0, width / 2, height / 2]])
        else:
            write_text(f"d/labels/{name}.txt", "0 .25 .25 .5 .5")
    assert len(uavcv("filter d").metadata_records) == 4
    for name in Path("d/images").glob("*.DNG"):
        Path("raw").mkdir(exist_ok=True)
        os.link(name, f"raw/{name.name}")
    for index, source in enumerate(("d", "raw --labels d")):
        result = uavcv(f"colorspace {source} --to linear,log --width 32 -o {index}/", status=1)
        assert re.findall(r"(\w+)\.DNG: .* drawn on an image of", result.stderr) == [
            "near",
            "wide",
        ]
        assert uavcv(f"filter {index}/log").boxes == [[0, 0, 16, 12]] * 2
        assert np.allclose(tifffile.imread(result.stdout.split()[0]) / 65535, 0.3, atol=0.002)


@pytest.mark.parametrize("size", [0, 9, 300, 12000])
def test_truncated_raw_reports_one_error(uavcv, size):
    os.truncate(save_dng("a.dng", GRAY), size)
    for line in ("colorspace a.dng --to log -o out/", "info a.dng"):
        assert uavcv(line, status=1).has_message("a.dng")


@pytest.mark.parametrize("options", ["--to 'D-Log M'", "--from dlog-m --to srgb"])
def test_d_log_m_is_rejected(uavcv, options):
    assert uavcv(f"colorspace a.dng {options} -o out/", status=2).has_message("not D-Log")
