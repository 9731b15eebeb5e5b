"""Baseline scripts for color conversion and enhancement, each on all cores.

Usage: color_peers.py NAME DIRECTORY [WEIGHTS]. Results are written to `out`.
"""

import os
import sys
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import cv2
import numpy as np

OUTPUT_DIRECTORY = Path("out")


def _develop_raw(path: Path, width: int | None) -> None:
    """Write the wildfire paper's Log RGB at `width` or, if it is None, full-size linear RGB."""
    import rawpy

    exposure = (
        {"auto_bright_thr": 1e-5} if width else {"no_auto_bright": True, "adjust_maximum_thr": 0}
    )
    with rawpy.imread(str(path)) as raw:
        rgb = raw.postprocess(gamma=(1, 1), output_bps=16, use_camera_wb=True, **exposure)
    if width:
        size = width, round(rgb.shape[0] * width / rgb.shape[1])
        resized = cv2.resize(rgb, size, interpolation=cv2.INTER_AREA).astype(np.float32)
        rgb = np.rint(np.log(np.maximum(resized, 1)) * (65535 / np.log(65535))).astype(np.uint16)
    cv2.imwrite(
        str(OUTPUT_DIRECTORY / f"{path.stem}.tif"),
        cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR),
        [cv2.IMWRITE_TIFF_COMPRESSION, 1],
    )


def run_log(paths: list[Path], width: int | None = 1024) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"  # A process for each core is faster than LibRaw's threads.
    with get_context("spawn").Pool() as pool:
        pool.map(partial(_develop_raw, width=width), paths, 1)


def run_linear(paths: list[Path]) -> None:
    run_log(paths, None)


def run_tone(paths: list[Path], steps: str) -> None:
    """Process images sequentially. OpenCV parallelizes each operation."""
    for path in paths:
        bgr = cv2.imread(str(path))
        for step in steps.split(","):
            lightness, a, b = cv2.split(cv2.cvtColor(bgr, cv2.COLOR_BGR2Lab))
            if step == "clahe":
                lightness = cv2.createCLAHE(3.0, (8, 8)).apply(lightness)
            else:
                a, b = (
                    cv2.addWeighted(c, 1, lightness, (128 - cv2.mean(c)[0]) * 1.2 / 255, 0)
                    for c in (a, b)
                )
            bgr = cv2.cvtColor(cv2.merge([lightness, a, b]), cv2.COLOR_Lab2BGR)
        cv2.imwrite(str(OUTPUT_DIRECTORY / path.name), bgr)


def run_esrgan(paths: list[Path], weights: str) -> None:
    import spandrel
    import torch

    torch.set_num_threads(os.cpu_count())
    model = spandrel.ModelLoader().load_from_file(weights).eval()
    for path in paths:
        rgb = torch.from_numpy(cv2.imread(str(path), cv2.IMREAD_COLOR_RGB))
        with torch.inference_mode():  # The input stays channels-last, which is faster.
            upscaled = model(rgb[None].permute(0, 3, 1, 2) / 255)[0].permute(1, 2, 0)
        cv2.imwrite(
            str(OUTPUT_DIRECTORY / f"{path.stem}.png"),
            (upscaled * 255).round().byte().numpy()[..., ::-1],
        )


if __name__ == "__main__":
    name, directory, *arguments = sys.argv[1:]
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    globals()[f"run_{name}"](sorted(Path(directory).iterdir()), *arguments)
