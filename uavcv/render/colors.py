"""The default class colors."""

from collections.abc import Sequence

from uavcv.core.class_names import Color

# Bright, distinct colors that contrast with green and brown terrain.
PALETTE: tuple[Color, ...] = (
    (255, 214, 0),
    (255, 64, 160),
    (255, 255, 255),
    (255, 112, 32),
    (168, 112, 255),
    (255, 48, 48),
    (64, 120, 255),
    (255, 176, 208),
    (192, 255, 64),
)
GROUND_TRUTH_COLOR: Color = (0, 224, 255)


def get_class_color(label: str, classes: Sequence[str]) -> Color:
    """Return the palette color for the case-insensitive index of `label` in `classes`."""
    index = [name.casefold() for name in (*classes, label)].index(label.casefold())
    return PALETTE[index % len(PALETTE)]
