"""SAM 2 as two cached ONNX graphs: an encoder for each window, and a decoder for each prompt."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from uavcv.core.archive import load_archive, save_archive
from uavcv.core.boxes import FloatArray
from uavcv.core.cache import get_cache_directory, load_or_compute
from uavcv.core.errors import require_extra, wrap_read_errors
from uavcv.imagery.windows import Window
from uavcv.models.backbone import compute_cache_key, resolve_repository
from uavcv.models.decoding import Float32Array
from uavcv.models.engines import choose_device, create_engine

DEFAULT_MODEL = "facebook/sam2.1-hiera-tiny"
INPUT_SIZE = 768
"""SAM was trained at 1024 px. This takes half the time; below it, accuracy falls quickly."""
CELL_SIZE, MASK_STRIDE = 16, 4
_VERSION = 1  # Increment when the conversion changes.
# SAM's prompt types: a foreground point or a box's two corners, padded to three tokens.
_POINT_TYPES, _BOX_TYPES = [1, 4, 4], [2, 3, 4]


class Masks(NamedTuple):
    logits: Float32Array
    """(mask, row, column). The first mask is for a box, and the other three are for a point."""
    scores: Float32Array
    """The model's estimate of each mask's IoU."""


class SamNetwork:
    """Instances are thread-safe, and run one request on each of `jobs` cores."""

    def __init__(
        self, name: str | None, device: str = "auto", jobs: int = 1, force_float32: bool = False
    ) -> None:
        """Load a Hugging Face repository or a directory, converting it on first use."""
        name = resolve_repository(name or DEFAULT_MODEL, "a SAM 2 model")
        on_cpu = choose_device(device) == "cpu"
        with wrap_read_errors(name, "a SAM 2 model"):
            graphs = load_or_compute(
                get_cache_path(name),
                lambda: _convert_model(name),
                lambda path: load_archive(path, _VERSION, "uavcv")[1],
                lambda path, graphs: save_archive(path, {"version": _VERSION}, graphs),
            )
        self._encoder = create_engine(graphs["encoder"].tobytes(), on_cpu, jobs, force_float32)
        self._encoder.warm_up((1, INPUT_SIZE, INPUT_SIZE, 3))
        # bfloat16 is too coarse for the coordinates of a prompt.
        self._decoder = create_engine(graphs["decoder"].tobytes(), on_cpu, jobs, True)

    def encode_image(self, rgb: Float32Array) -> Float32Array:
        """Return (row, column, x and y then features) for `INPUT_SIZE` square RGB in [0, 1]."""
        centers = np.arange(CELL_SIZE / 2, INPUT_SIZE, CELL_SIZE, dtype=np.float32) / INPUT_SIZE
        with self._encoder.run(rgb[None]) as (features,):
            return np.dstack([*np.meshgrid(centers, centers), features])

    def decode_masks(self, features: Float32Array, cells: Window, box: FloatArray) -> Masks:
        """Predict masks for `box`, in input pixels, within `cells`. An empty box is a point.

        The time is proportional to the number of cells, so a small object should use few.
        """
        tokens = np.zeros((3 + cells.height * cells.width, features.shape[-1]), np.float32)
        tokens[:2, :2] = (box.reshape(2, 2) + 0.5) / INPUT_SIZE
        tokens[:3, 2:7] = np.eye(5)[_POINT_TYPES if (box[:2] == box[2:]).all() else _BOX_TYPES]
        crop = features[cells.y0 : cells.y1, cells.x0 : cells.x1]
        tokens[3:].reshape(crop.shape)[:] = crop
        with self._decoder.run(tokens[None]) as (logits, scores):
            # The values of a cell are 2 x 2 blocks of 2 x 2.
            logits = logits.reshape(*crop.shape[:2], 2, 2, 2, 2, -1).transpose(6, 0, 2, 4, 1, 3, 5)
            return Masks(logits.reshape(len(scores), 4 * cells.height, -1), scores.copy())


def get_cache_path(name: str) -> Path:
    return get_cache_directory(f"sam-{_VERSION}") / f"{compute_cache_key(name)}.npz"


def _convert_model(name: str) -> dict[str, Any]:
    require_extra("ml", ("torch", "timm", "ultralytics"), f"{name}: reading it the first time")
    from uavcv.nn.pretrained import download_repository
    from uavcv.nn.sam import export_sam

    directory = Path(name) if Path(name).is_absolute() else download_repository(name, "--model")
    encoder, decoder = (np.frombuffer(g, np.uint8) for g in export_sam(directory, INPUT_SIZE))
    return {"encoder": encoder, "decoder": decoder}
