"""The metadata stored in a model file: its classes, preprocessing and provenance."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np
import yaml
from numpy.typing import NDArray

from uavcv.core.serialization import check_version

VERSION = 1
CARD_KEY = "uavcv"
METADATA_NAME = "metadata.yaml"
"""The file that holds the card in an exported directory."""
IMAGENET_MEAN, IMAGENET_STD = 0.45, 0.225
"""ImageNet statistics, which pretrained networks expect."""
_DEEPNESS_TASKS = {"YOLO_Ultralytics_segmentation": "segment", "YOLO_Ultralytics_obb": "obb"}


class Normalization(NamedTuple):
    """A dataset's per-channel RGB mean and standard deviation, on a scale of 0 to 1."""

    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    @property
    def affine(self) -> NDArray[np.float32]:
        """The (2, 3) gains and offsets that map these statistics to ImageNet's."""
        gain = IMAGENET_STD / np.array(self.deviation)
        return np.array([gain, IMAGENET_MEAN - gain * self.mean], np.float32)


@dataclass(frozen=True)
class ModelCard:
    classes: tuple[str, ...]
    tile_px: int = 640
    """The size of the training crops, or a larger default window."""
    stride: int = 32
    """The input height and width must be multiples of this."""
    gsd_m: float | None = None
    scale: float = 1.0
    """The factor by which images are resized for the network, in addition to that for `gsd_m`."""
    min_object_px: float | None = None
    """If set, a large image without a GSD is downscaled as far as keeps its objects this large."""
    threshold: float = 0.25
    """The default score threshold: that of the best validation F1, if known."""
    nms_iou: float | None = None
    """The model's IoU threshold for non-maximum suppression, if it has one."""
    white: Mapping[str, int | float] | None = None
    """By dtype other than uint8, the pixel value that maps to 1 at the network's input."""
    color_space: str = "srgb"
    steps: tuple[str, ...] = ()
    exposure: tuple[float, float | None] | None = None
    """The RAW development settings of the training images, as in `ImageMetadata`."""
    mean: tuple[float, ...] | None = None
    deviation: tuple[float, ...] | None = None
    """The std of the training images. It and `mean` are set if the network normalizes its input."""
    whole: bool = False
    """Whether the training images were resized to `tile_px`."""
    architecture: str | None = None
    design: Mapping[str, Any] | None = None
    """The architecture's `ModelConfig` options."""
    training_data: str | None = None
    license: str | None = None
    task: str = "detect"
    """`detect`, `segment`, `obb` (oriented boxes) or `classify`."""
    modality: str | None = None
    """`rgb` or `thermal`, where the model is only valid for that type of image."""
    stretch: bool = False
    """Whether training images with a large offset, such as thermal counts, were stretched."""
    layout: str | None = None
    """The `OutputLayout` of a graph that uavcv did not build, if it had to be identified."""

    @property
    def normalization(self) -> Normalization | None:
        return Normalization(self.mean, self.deviation) if self.mean and self.deviation else None

    def to_json(self) -> str:
        return json.dumps({"version": VERSION, **asdict(self)})

    @classmethod
    def from_json(cls, text: str) -> Self:
        values = json.loads(text)
        check_version(values["version"], VERSION)
        return msgspec.convert(values, cls)  # Ignores the keys that a later release adds.

    def to_metadata(self) -> dict[str, str]:
        """Return ONNX metadata, including the keys that Ultralytics needs to run the file."""
        return {
            CARD_KEY: self.to_json(),
            "task": self.task,
            "names": repr(dict(enumerate(self.classes))),
            "imgsz": str([self.tile_px] * 2),
            "stride": str(self.stride),
            "batch": "1",
        }

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str], classes: Sequence[str] = ()) -> Self:
        """Parse the ONNX metadata of uavcv, Ultralytics, YOLOv5 or Deepness.

        `classes` names the classes of a model whose metadata has none.
        """
        if CARD_KEY in metadata:
            return cls.from_json(metadata[CARD_KEY])

        def parse_value(key: str, default: Any = None) -> Any:
            """YAML parses both Deepness' JSON and Ultralytics' Python literals."""
            return yaml.safe_load(metadata[key]) if key in metadata else default

        if (model_type := parse_value("model_type", "Detector")).lower() != "detector":
            raise ValueError(f"its model_type is '{model_type}', but only Detector is supported")
        task = metadata.get("task") or _DEEPNESS_TASKS.get(parse_value("det_type"), "detect")
        if task not in ("detect", "segment", "obb"):
            raise ValueError(
                f"its task is '{task}', but only detect, segment and obb are supported"
            )
        names = _parse_class_names(parse_value("class_names") or parse_value("names") or classes)
        if not names:
            raise ValueError("it names no classes; pass them to detect, as in --classes car,truck")
        size = parse_value("imgsz") or parse_value("tile_size", 640)
        resolution_cm, nms_iou = parse_value("resolution"), parse_value("det_iou_thresh")
        mean, std = parse_value("standardization_mean"), parse_value("standardization_std")
        return cls(
            classes=names,
            tile_px=max(size) if isinstance(size, list) else int(size),
            stride=max(32, int(metadata.get("stride", 32))),
            gsd_m=float(resolution_cm) / 100 if resolution_cm else None,
            threshold=float(parse_value("det_conf", cls.threshold)),
            nms_iou=float(nms_iou) if nms_iou else None,
            mean=tuple(map(float, mean)) if mean and std else None,
            deviation=tuple(map(float, std)) if mean and std else None,
            license=metadata.get("license"),
            task=task,
        )


def _parse_class_names(names: Any) -> tuple[str, ...]:
    """Parse a list, a mapping from indices, or Deepness' list of one mapping for each output.

    >>> _parse_class_names([{"1": "truck", "0": "car"}])
    ('car', 'truck')
    """
    if isinstance(names, list) and isinstance(names[0], dict):
        names = names[0]
    if isinstance(names, dict):
        names = [names[key] for key in sorted(names, key=int)]
    return tuple(map(str, names))
