"""Color and enhancement. The DNGs are synthetic: real photos, upscaled, mosaicked and noised."""

import os
import shutil
import sys
from pathlib import Path

import cv2
import mosaic
import numpy as np
from measure import (
    WORK_DIRECTORY,
    measure_clean_run,
    measure_command,
    measure_interleaved,
    print_comparison,
    print_costs,
    print_table,
)

sys.path.append(str(Path(__file__).resolve().parents[1]))
from tests.support.dng import X_TRANS, pack_gain_map, pack_warp, save_dng

PEER = f"python {Path(__file__).resolve().with_name('color_peers.py')}"
SIZE = 8192, 5460
_PHOTOS = "flight-brighton-dji/images"
_LOSSLESS = {
    "compression": "jpeg",
    "compressionargs": {"lossless": True, "bitspersample": 14},
    "tile": (256, 256),
}
_SHADING = 1 + np.hypot(*np.mgrid[-1:1:32j, -1:1:32j])[..., None] ** 2 * [0.3, 0.25, 0.2]
_LENS = {3: [pack_gain_map(_SHADING, SIZE), pack_warp(*[(0.99, 0.02, 0, 0, 0, 0)] * 3)]}
DNG_VARIANTS = {
    "plain": (12, {}),
    "compressed": (6, _LOSSLESS),
    "corrected": (6, {"opcodes": _LENS}),
    "x-trans": (2, {"pattern": X_TRANS}),
    "linear": (2, {"pattern": None}),
}


def build_dngs(data: Path, variant: str) -> str:
    count, options = DNG_VARIANTS[variant]
    for index, photo in enumerate(sorted((data / _PHOTOS).iterdir())[4:6]):
        if not (path := WORK_DIRECTORY / f"dng-{variant}/{index:02}.dng").exists():
            resized = cv2.resize(
                cv2.imread(str(photo), cv2.IMREAD_COLOR_RGB), SIZE, interpolation=cv2.INTER_CUBIC
            )
            linear_rgb = cv2.LUT(resized, np.float32(0.45 * (np.arange(256) / 255) ** 2.2 + 0.004))
            linear_rgb += (
                np.random.default_rng(0).standard_normal(linear_rgb.shape, np.float32)
                * np.sqrt(linear_rgb)
                * 0.006
            )
            save_dng(path, linear_rgb, **options)
            for copy_index in range(index + 2, count, 2):
                os.link(path, path.with_stem(f"{copy_index:02}"))
    return f"dng-{variant}"


def _measure_psnr(uavcv_command: str, peer_command: str) -> str:
    """Return the minimum PSNR between the images that the two commands write."""
    measure_clean_run(peer_command)
    measure_command("rm -rf theirs; mv out theirs")
    measure_command(uavcv_command)
    psnr_values = []
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_ERROR)
    for path in (WORK_DIRECTORY / "theirs").iterdir():
        a, b = (
            cv2.imread(str(p), cv2.IMREAD_UNCHANGED)
            for p in (path, next((WORK_DIRECTORY / "out").glob(f"{path.stem}.*")))
        )
        psnr_values.append(cv2.PSNR(a, b, np.iinfo(a.dtype).max))
    return f"{min(psnr_values):.1f}"


def benchmark_raw(data: Path) -> None:
    """45 MP DNGs to Log RGB 1024 px wide, and to linear light at full size, against rawpy."""
    resized_command, full_size_command = (
        "uavcv colorspace {} --to log --preset paper -o out/",
        "uavcv colorspace {} --to linear -o out/",
    )
    directories = {variant: build_dngs(data, variant) for variant in DNG_VARIANTS}
    jobs = {
        f"{DNG_VARIANTS[k][0]} {k}, 1024 px": (resized_command.format(f), f"{PEER} log {f}")
        for k, f in directories.items()
    }
    jobs |= {
        f"{DNG_VARIANTS[k][0]} {k}, full size": (full_size_command.format(f), f"{PEER} linear {f}")
        for k, f in directories.items()
        if k != "plain"
    }
    print_comparison(jobs, "rawpy", round_count=1)
    compared_jobs = ("12 plain, 1024 px", "6 compressed, full size", "2 x-trans, full size")
    print_table(
        ["Job", "dB from rawpy's"], [[job, _measure_psnr(*jobs[job])] for job in compared_jobs]
    )


def benchmark_spaces(data: Path) -> None:
    """12 plain DNGs to one space and to six, 1024 px wide, with one fixed exposure."""
    command = f"uavcv colorspace {build_dngs(data, 'plain')} --width 1024 -o out/ --to"
    measurements = measure_interleaved(
        {to: f"{command} {to}" for to in ("log", "srgb,linear,log,xyz,lms,dlog")}, 5
    )
    print_table(
        ["Spaces", "Seconds", "Peak MB"], [[to, *cost.cells] for to, cost in measurements.items()]
    )


def benchmark_tone(data: Path) -> None:
    """40 real photos of 9 MP against an OpenCV loop; then 600 MP."""
    shutil.rmtree(WORK_DIRECTORY / "photos", ignore_errors=True)
    (WORK_DIRECTORY / "photos").mkdir()
    for index, photo in enumerate(sorted((data / _PHOTOS).iterdir()) * 4):
        shutil.copyfile(photo, WORK_DIRECTORY / f"photos/{index}.jpg")
    jobs = {
        s: (f"uavcv enhance photos --steps {s} -o out/", f"{PEER} tone photos {s}")
        for s in ("clahe,wb", "clahe", "wb")
    }
    print_comparison(jobs, "OpenCV")
    mosaic.build_mosaic(data, WORK_DIRECTORY / "600.tif", 600)
    print_costs(
        [
            "uavcv enhance 600.tif --steps clahe,wb -o out.tif",
            "uavcv colorspace 600.tif --to log --width 8000 -o out.tif",
        ]
    )


def benchmark_esrgan(data: Path) -> None:
    """Real images, with the weights that UPSCALERS lists, against spandrel on PyTorch."""
    shutil.rmtree(WORK_DIRECTORY / "scenes", ignore_errors=True)
    (WORK_DIRECTORY / "scenes").mkdir()
    for scene in ("forest/forest55", "harbor/harbor55", "river/river55"):
        shutil.copy(data / f"ucmerced-classes/val/{scene}.jpg", WORK_DIRECTORY / "scenes")
    jobs = {
        Path(w).stem: (
            f"uavcv enhance scenes --steps esrgan --weights {w} --format png -o out/",
            f"{PEER} esrgan scenes {w}",
        )
        for w in os.environ.get("UPSCALERS", "").split()
    }
    print_table(
        ["Weights", "dB from spandrel's"],
        [[name, _measure_psnr(*commands)] for name, commands in jobs.items()],
    )
    print_comparison(jobs, "spandrel", round_count=1)


PARTS = (benchmark_raw, benchmark_spaces, benchmark_tone, benchmark_esrgan)
