"""Architecture names and their configurable options."""

from dataclasses import asdict, dataclass
from typing import Annotated, Any

from msgspec import Meta

from uavcv.core.errors import UsageError
from uavcv.core.settings import check_bounds

BACKBONE_FILES = ("config.json", "model.safetensors")
BACKBONE_VERSION = 3
"""Increment when the features of a backbone change."""
DOWNLOAD_HINT = "pass --weights FILE, or --from-scratch"
DEFAULT_ARCHITECTURE = "yolo11n"
CROWNS, DRONE_YOLO, FRUIT_YOLO, DDQ, CO_DETR = (
    "crowns",
    "drone-yolo",
    "fruit-yolo12n",
    "ddq",
    "co-detr",
)
DINO_CROWNS, STOCK = "crowns-dino", "stock"
MAX_QUERY_COUNT = 4000
_DRONE_NAMES = [f"{DRONE_YOLO}-{scale}" for scale in ("nano", "tiny", "small", "medium", "large")]
_STOCK_NAMES = [
    f"yolo{version}{size}{suffix}"
    for suffix, versions in {
        "": ("v5", "v8", "v9", "v10", "11", "12", "26"),
        "-seg": ("v8", "11", "12"),
        "-obb": ("v8", "11", "12", "26"),
        "-p2": ("v8", "26"),
        "-p6": ("v8", "26"),
    }.items()
    for version in versions
    for size in ("tsmc" if version == "v9" else "nsmlx")
]
LISTED_ARCHITECTURES = (*_DRONE_NAMES, FRUIT_YOLO, DDQ, CO_DETR, CROWNS, DINO_CROWNS, *_STOCK_NAMES)
"""Every name that `--arch` accepts."""
PUBLISHED_CLASS_COUNTS = {DRONE_YOLO: 10, FRUIT_YOLO: 1, DDQ: 4, CO_DETR: 4, CROWNS: 1, STOCK: 80}
"""The number of classes with which each family's size was published."""
_DETR_OPTIONS = ("backbone", "width", "layers", "queries")
FAMILY_OPTIONS: dict[str, tuple[str, ...]] = {
    DRONE_YOLO: ("p2", "sandwich", "repvgg"),
    FRUIT_YOLO: ("bifpn", "attention"),
    DDQ: _DETR_OPTIONS,
    CO_DETR: (*_DETR_OPTIONS, "rois"),
    DINO_CROWNS: ("components",),
}
"""The fields of `ModelConfig`, by architecture or family."""
_Attention = Annotated[
    str, Meta(pattern="^(ca|eca|cbam|simam|none)$", description="ca, eca, cbam, simam or none")
]
_Width = Annotated[
    int, Meta(ge=64, le=1024, multiple_of=32, description="a multiple of 32 from 64 to 1024")
]
_LayerCount = Annotated[int, Meta(ge=1, le=12)]
_QueryCount = Annotated[int, Meta(ge=4, le=MAX_QUERY_COUNT)]


def get_architecture_task(name: str) -> str:
    return {"-seg": "segment", "-obb": "obb"}.get(name[-4:], "detect")


def get_family(name: str | None) -> str:
    """Return the family of `name`. None denotes an Ultralytics network with its own YAML dict."""
    if name in (CROWNS, FRUIT_YOLO, DDQ, CO_DETR):
        return str(name)
    if name == DINO_CROWNS:
        return CROWNS
    if name in _DRONE_NAMES:
        return DRONE_YOLO
    if name is None or name in _STOCK_NAMES:
        return STOCK
    raise UsageError(
        f"--arch {name}: unknown architecture; choose one that uavcv models lists,"
        f" such as {DEFAULT_ARCHITECTURE}, {DEFAULT_ARCHITECTURE}-seg, {_DRONE_NAMES[0]},"
        f" {FRUIT_YOLO}, {DDQ} or {CO_DETR}"
    )


@dataclass(frozen=True)
class ModelConfig:
    p2: bool = True
    sandwich: bool = True
    repvgg: bool = True
    bifpn: bool = True
    attention: _Attention = "ca"
    backbone: str = "resnet18.a1_in1k"
    width: _Width = 128
    layers: _LayerCount = 3
    queries: _QueryCount = 300
    """The maximum number of detections in a tile."""
    rois: _QueryCount = 64
    """The number of proposals per image on which Co-DETR's two-stage head is trained."""
    components: bool = False
    """Predict a probability map for each class, whose connected components are the objects."""

    def __post_init__(self) -> None:
        check_bounds(self)

    def get_options(self, name: str | None) -> dict[str, Any]:
        """Return the options that apply to the architecture `name`."""
        keys = FAMILY_OPTIONS.get(str(name)) or FAMILY_OPTIONS.get(get_family(name), ())
        return {key: asdict(self)[key] for key in keys}
