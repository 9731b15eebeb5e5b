"""Augmentation that renders a white-hot thermal image in a random display palette."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from uavcv.training.transforms import ColorTransform

_COLORMAPS = (
    *(cv2.COLORMAP_INFERNO, cv2.COLORMAP_MAGMA, cv2.COLORMAP_PLASMA, cv2.COLORMAP_HOT),
    *(cv2.COLORMAP_JET, cv2.COLORMAP_TURBO, cv2.COLORMAP_RAINBOW, cv2.COLORMAP_VIRIDIS),
)
# Evenly spaced RGB colors, from cold to hot, that approximate common camera palettes.
_COLOR_STOPS = {
    "iron": "000000 20008c 9100a0 d83c46 f58200 ffcd14 ffffff",
    "rainbow": "000000 0028b4 00a0c8 28be28 f0e600 ff3c14 ffffff",
    "high contrast": "000000 c800c8 0000b4 00dcdc 007800 e6e600 c80000 ffffff",
    "arctic": "000a50 003cdc 32c8f0 646464 dc6400 ffc800 ffffff",
    "lava": "000000 14469b 00828c 821e78 e61e28 ff9600 ffffff",
    "hot spot": "000000 333333 666666 999999 cccccc ff7800 ff0000",
}
_BLACK_HOT_PROBABILITY, _RANDOM_STOPS_PROBABILITY = 0.3, 0.15
_GRAY_RAMP = np.arange(256, dtype=np.uint8)[:, None]


def _interpolate_stops(stops: NDArray[np.uint8]) -> NDArray[np.uint8]:
    positions = np.linspace(0, 255, len(stops))
    channels = [np.interp(_GRAY_RAMP, positions, channel) for channel in stops.T]
    return np.dstack(channels).astype(np.uint8)


_LOOKUP_TABLES = [cv2.applyColorMap(_GRAY_RAMP, name)[..., ::-1].copy() for name in _COLORMAPS] + [
    _interpolate_stops(np.frombuffer(bytes.fromhex(stops), np.uint8).reshape(-1, 3))
    for stops in _COLOR_STOPS.values()
]


def apply_random_palette(
    rgb: NDArray[np.uint8], transform: ColorTransform, probability: float, rng: np.random.Generator
) -> NDArray[np.uint8]:
    """Return `rgb` as white-hot gray or, with `probability`, as black-hot or in a color palette.

    The tone curve of `transform` is applied first, as a camera's gain control would be.
    """
    levels = transform.matrix[0].sum() * _GRAY_RAMP / 255 + transform.offset.mean()
    tone_curve = (255 * levels.clip(0, 1) ** transform.gamma).round().astype(np.uint8)
    gray = cv2.LUT(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), tone_curve)
    image: Any = cv2.cvtColor(gray, cv2.COLOR_GRAY2RGB)
    if rng.random() >= probability:
        return image
    choice = rng.random()
    if choice < _BLACK_HOT_PROBABILITY:
        return 255 - image
    table = _LOOKUP_TABLES[rng.integers(len(_LOOKUP_TABLES))]
    if choice > 1 - _RANDOM_STOPS_PROBABILITY:
        table = _interpolate_stops(rng.integers(0, 256, (4, 3), np.uint8))
    image = cv2.LUT(image, table)
    if rng.random() < 0.5:  # Cameras save JPEG, which subsamples the chroma.
        encoded = cv2.imencode(".jpg", cv2.cvtColor(image, cv2.COLOR_RGB2BGR))[1]
        image = cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB)
    return image
