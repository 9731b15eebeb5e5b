"""I/O baselines: image decoding and encoding on all cores, and copying JSON Lines."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def run_photos(directory: str) -> None:
    import cv2

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda path: cv2.imread(path).shape, Path(directory).rglob("*.jpg")))


def run_raster(path: str) -> None:
    import rasterio

    with rasterio.Env(GDAL_CACHEMAX=64), rasterio.open(path, num_threads="all_cpus") as file:
        for top in range(0, file.height, 512):
            file.read(window=((top, min(top + 512, file.height)), (0, file.width)))


def run_recode(directory: str) -> None:
    import cv2

    Path("out").mkdir()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        paths = Path(directory).iterdir()
        list(pool.map(lambda path: cv2.imwrite(f"out/{path.name}", cv2.imread(path)), paths))


def run_copies(directory: str) -> None:
    """Write five copies of each training image, at the JPEG settings of `augment`."""
    import cv2

    sampling = cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444

    def write_copies(path: Path) -> None:
        bgr = cv2.imread(path)
        for index in range(5):
            cv2.imwrite(f"out/{index}-{path.name}", bgr, sampling)

    Path("out").mkdir()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(write_copies, Path(directory).glob("**/train/**/*.jpg")))


def run_tiles(path: str) -> None:
    import cv2
    import rasterio

    def write_row(top: int) -> None:
        with rasterio.open(path) as file:
            red, green, blue = file.read(window=((top, top + 512), (0, file.width)))
        bgr = cv2.merge([blue, green, red])
        for left in range(0, bgr.shape[1], 512):
            tile = bgr[:, left : left + 512]
            cv2.imwrite(f"out/{left}-{top}.jpg", tile, [cv2.IMWRITE_JPEG_QUALITY, 75])

    Path("out").mkdir()
    with rasterio.open(path) as file, ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(write_row, range(0, file.height, 512)))


def run_lines(path: str) -> None:
    import orjson

    with Path(path).open("rb") as file:
        sys.stdout.buffer.writelines(orjson.dumps(orjson.loads(line)) + b"\n" for line in file)


if __name__ == "__main__":
    globals()[f"run_{sys.argv[1]}"](sys.argv[2])
