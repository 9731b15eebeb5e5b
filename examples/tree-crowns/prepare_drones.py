"""Merge the tree datasets into one single-class YOLO dataset, balanced by repeating images.

With --holdout, `val` is whole NEON sites, one larch stand, a strip of the palm plantation and some
of the urban images.
"""

import argparse
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from composites import crop_crowns, draw_lattice, read_backgrounds, render_composite
from tighten import tighten_boxes

from uavcv.core.boxes import FloatArray, clip_boxes, get_box_centers, get_box_sizes
from uavcv.imagery.files import open_image
from uavcv.imagery.image import Array
from uavcv.labels.read import LabelReader

# The demo's plot, a plot with an empty label file, and the NEON sites and larch stand that are
# reserved for independent tests.
EXCLUDED_PATTERN = re.compile("OSBS_029|SERC_004|TEAK|NIWO|BONA|DELA|B03_")
HOLDOUT_PATTERN = re.compile(
    "ONAQ|SCBI|SERC|TALL|UNDE|WREF|B01_|mediumresidential(11|12|59|6)|intersection(49|57)"
)
# Model-labelled crowns in UC Merced images. They are enlarged from 30 to 15 cm per pixel.
URBAN_LABELS, URBAN_SCALE = Path(__file__).with_name("urban-crowns.csv"), 2
PALM_HOLDOUT_OFFSET_PX, PALM_TILE_PX = 7680, 512
# Larch crowns are 60 px wide at the published 640 px. A third are reduced, to extend the range.
LARCH_IMAGE_SIZES = (384, 640, 640)
# Raw NEON plots hold 3% of the boxes. SJER's are half of those plots, and hold few trees each.
REPEAT_COUNTS = {"neon": 10, "savanna": 3, "equalized": 2, "larch": 1, "palm": 2, "urban": 4}
# The sites with the smallest crowns are rare, and get this many times as many copies.
BOREAL_PATTERN, BOREAL_FACTOR = re.compile("DEJU|HEAL"), 3
COMPOSITE_COUNT, LATTICE_COUNT = 400, 100


@dataclass(frozen=True)
class Sample:
    source: str
    path: Path
    rgb: Array
    boxes: FloatArray

    @property
    def holdout_split(self) -> str | None:
        """The split under --holdout, or None for a palm tile that overlaps the `val` strip."""
        if self.source != "palm":
            return "val" if HOLDOUT_PATTERN.search(self.path.name) else "train"
        offset = int(self.path.name.split("_")[1])
        if offset >= PALM_HOLDOUT_OFFSET_PX:
            return "val"
        return "train" if offset + PALM_TILE_PX <= PALM_HOLDOUT_OFFSET_PX else None


def read_annotations(data: Path, datasets: Path) -> Iterator[tuple[str, Path, FloatArray]]:
    """Yield the source name, the image path and the pixel boxes of each labeled image."""
    evaluation = datasets / "neon-evaluation"
    raw_plots = {
        Path(str(plot.image)).stem: (Path(str(plot.image)), plot.objects.boxes)
        for plot in LabelReader().read_dataset(data / "neon-trees-voc").samples
    }
    # Where both sets hold a plot, the benchmark's labels are the later revision.
    for annotation in sorted(evaluation.glob("annotations/*.xml")):
        if (path := evaluation / "RGB" / f"{annotation.stem}.tif").exists():
            raw_plots[path.stem] = path, LabelReader().read_dataset(annotation).objects.boxes
    for name, (path, boxes) in raw_plots.items():
        yield "savanna" if "SJER" in name else "neon", path, boxes
    for source, directory in (
        ("equalized", data / "neon-treetops-yolo"),
        ("larch", datasets / "larch"),
        ("palm", datasets / "oil-palm/v2"),
    ):
        for image in LabelReader().read_dataset(directory).samples:
            yield source, Path(str(image.image)), image.objects.boxes
    rows = np.loadtxt(URBAN_LABELS, str, delimiter=",", skiprows=1)
    for path in sorted(data.glob("ucmerced-classes/*/*/*.jpg")):
        if len(boxes := rows[rows[:, 0] == path.name, 1:]):
            yield "urban", path, boxes.astype(float)


def read_rgb(path: Path) -> Array:
    with open_image(path) as image:
        return image.read().rgb


def read_samples(data: Path, datasets: Path) -> Iterator[Sample]:
    for source, path, boxes in read_annotations(data, datasets):
        if EXCLUDED_PATTERN.search(path.name):
            continue
        rgb = read_rgb(path)
        if source == "equalized" and "train" in path.parts[-3:]:
            boxes = tighten_boxes(rgb, boxes)
        if source == "urban":
            rgb = cv2.resize(rgb, None, None, URBAN_SCALE, URBAN_SCALE, cv2.INTER_CUBIC)
            boxes = boxes * URBAN_SCALE
        yield Sample(source, path, rgb, clip_boxes(boxes, (0, 0, *rgb.shape[1::-1])))


def write_labels(image_path: Path, rgb: Array, boxes: FloatArray) -> None:
    root, *subdirectories = image_path.parents[3], *image_path.parts[-3:]
    label_path = root.joinpath("labels", *subdirectories).with_suffix(".txt")
    for path in (image_path, label_path):
        path.parent.mkdir(parents=True, exist_ok=True)
    rows = np.hstack([get_box_centers(boxes), get_box_sizes(boxes)]) / (rgb.shape[1::-1] * 2)
    np.savetxt(label_path, rows, "0 %.5f %.5f %.5f %.5f")


def write_image(path: Path, rgb: Array, boxes: FloatArray, repeat_count: int = 1) -> None:
    write_labels(path, rgb, boxes)
    cv2.imwrite(str(path), rgb[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 88])
    for index in range(1, repeat_count):
        link = path.with_stem(f"{path.stem}-{index}")
        write_labels(link, rgb, boxes)
        link.symlink_to(path.name)


def write_dataset(data: Path, datasets: Path, output: Path, holdout: bool) -> None:
    shutil.rmtree(output, ignore_errors=True)
    crowns = []
    for index, sample in enumerate(read_samples(data, datasets)):
        split = sample.holdout_split if holdout else "train"
        path = output / "images" / str(split) / sample.source / sample.path.name
        rgb, boxes = sample.rgb, sample.boxes
        if split == "val" and sample.source == "urban":
            write_image(path, rgb, boxes)
        elif split == "val":  # Scores are taken on the images as they were published.
            write_labels(path, rgb, boxes)
            shutil.copyfile(sample.path, path)
        elif split == "train":
            if sample.source == "larch":
                image_size = LARCH_IMAGE_SIZES[index % len(LARCH_IMAGE_SIZES)]
                boxes = boxes * image_size / len(rgb)
                rgb = cv2.resize(rgb, (image_size, image_size), interpolation=cv2.INTER_AREA)
            factor = BOREAL_FACTOR if BOREAL_PATTERN.match(path.name) else 1
            write_image(path.with_suffix(".jpg"), rgb, boxes, factor * REPEAT_COUNTS[sample.source])
        if sample.holdout_split == "train" and sample.source not in ("palm", "urban"):
            step = 40 if sample.source == "larch" else 1
            crowns += crop_crowns(sample.rgb, sample.boxes[::step])
    backgrounds, random = read_backgrounds(data), np.random.default_rng(0)
    for index in range(COMPOSITE_COUNT):
        path = output / f"images/train/composite/{index}.jpg"
        write_image(path, *render_composite(backgrounds, crowns, random))
    for index in range(LATTICE_COUNT):
        lattice = draw_lattice(backgrounds[random.integers(len(backgrounds))], random)
        write_image(output / f"images/train/lattice/{index}.jpg", lattice, np.empty((0, 4)))
    validation = "val: images/val\n" if holdout else ""
    (output / "data.yaml").write_text(f"train: images/train\n{validation}names: [tree]\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "datasets", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--holdout", action="store_true")
    write_dataset(**vars(parser.parse_args()))
