"""The settings of a training run."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from uavcv.core.errors import UsageError
from uavcv.core.settings import Fraction, NonNegativeFloat, NonNegativeInt, check_bounds

_ImageSize = Annotated[int, Meta(ge=32, le=4096)]
_BatchSize = Annotated[int, Meta(ge=1, description="an integer of at least 1")]
_Scale = Annotated[float, Meta(ge=0.01, le=8, description="a number from 0.01 to 8")]
_PasteCount = Annotated[float, Meta(ge=0, le=100, description="a number from 0 to 100")]
_Optimizer = Annotated[
    str, Meta(pattern="^(adamw|adam|sgd|muon)$", description="adamw, adam, sgd or muon")
]
_Modality = Annotated[str, Meta(pattern="^(rgb|thermal)$", description="rgb or thermal")]


@dataclass(frozen=True)
class TrainConfig:
    """Hyperparameters, named as in `--set`. The defaults suit a CPU."""

    imgsz: _ImageSize | None = None
    """The crop size in pixels. By default, the longest side of any image, up to 640."""
    epochs: NonNegativeFloat | None = None
    minutes: NonNegativeFloat | None = None
    batch: _BatchSize = 8
    seed: NonNegativeInt = 0
    patience: NonNegativeInt = 0
    """Validate after each epoch, and stop after this many without a higher AP. 0 disables it."""
    checks: NonNegativeInt = 10
    """Without `patience`, the maximum number of validations. With 0, the last weights are kept."""
    optimizer: _Optimizer = "adamw"
    lr: NonNegativeFloat = 0.002
    momentum: Fraction = 0.9
    warm_up: NonNegativeFloat | None = None
    """In epochs. By default, 30 steps."""
    clip: NonNegativeFloat = 10.0
    """The maximum gradient norm."""
    backbone_lr: NonNegativeFloat = 1.0
    """The learning rate of a timm backbone, relative to `lr`."""
    freeze: NonNegativeInt = 0
    """The number of leading layers of a YOLO, or stages of `crowns`, that are not trained."""
    freeze_norms: bool = False
    """Keep the batch norm statistics of a timm backbone."""
    weight_decay: NonNegativeFloat = 0.01
    shape_iou: bool = False
    shape_scale: NonNegativeFloat = 0.0
    normalize: bool | None = None
    """Normalize by the dataset's mean and std. By default, unless all images are 8-bit sRGB."""
    whole: bool = False
    """Resize each image to `imgsz`, in training and inference."""
    scale: _Scale = 1.0
    """Resize each image by this factor, in training and inference."""
    rotate: Fraction = 0.0
    """The fraction of the synthetic variants of the images that are rotated by any angle."""
    paste: _PasteCount = 0.0
    """The number of attempts, for each crop's area, to paste an object into those variants."""
    zoom_min: float = 0.6
    zoom_max: float = 1.4
    mosaic: Fraction = 0.5
    """The fraction of crops composed of four images."""
    focus: Fraction | None = None
    """The fraction of crops placed on an object. By default, 0.6 in large images and else 0."""
    min_visible: Fraction = 0.3
    """The fraction of an object that a crop must exceed to keep its label."""
    color: Fraction = 0.3
    """The strength of changes in brightness, contrast, saturation and sharpness, from 0 to 1."""
    hue: Fraction = 0.0
    """The strength of changes in hue, from 0 to 1. Use 0 if color determines the class."""
    palette: Fraction = 0.0
    """For white-hot thermal images: the fraction of crops shown black-hot or in a color palette."""
    turn: Fraction = 1.0
    """The fraction of crops that may be flipped vertically and transposed. 0 for oblique views."""
    iou: Fraction = 0.5
    """The minimum IoU of a true positive when the score threshold is chosen."""
    nms_iou: Fraction | None = None
    threshold: Fraction | None = None
    """The score threshold to record in the model, instead of the one chosen by validation."""
    credit: str | None = None
    """The name to record as the training data, instead of the dataset's name."""
    license: str = "AGPL-3.0"
    modality: _Modality | None = None
    """`rgb` or `thermal`. Recorded in the model, which then rejects images of the other type."""

    def __post_init__(self) -> None:
        check_bounds(self)
        if not 0.1 <= self.zoom_min <= self.zoom_max <= 10:
            raise UsageError(
                "--set: expected 0.1 <= zoom_min <= zoom_max <= 10,"
                f" got {self.zoom_min} and {self.zoom_max}"
            )
        if self.epochs is not None and self.minutes is not None:
            raise UsageError("pass --epochs or --minutes, not both")
