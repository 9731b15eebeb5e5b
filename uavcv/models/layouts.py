"""The output layouts of detectors that decode their own boxes: identification and parsing."""

from collections.abc import Mapping, Sequence
from enum import StrEnum

import numpy as np

from uavcv.core.boxes import Array, FloatArray, IndexArray, from_cxcywh


class OutputLayout(StrEnum):
    """The values of each candidate. Mask coefficients or an angle may follow."""

    YOLOV8 = "yolov8"
    """A column per anchor: center and size in pixels, and class scores."""
    END_TO_END = "end-to-end"
    """A row per detection: corners in pixels, score and class index."""
    YOLOV5 = "yolov5"
    """A row per anchor: center and size in pixels, objectness and class scores. Also v6 and v7."""
    RTDETR = "rtdetr"
    """A row per detection: normalized center and size, score and class index."""
    RTDETR_QUERIES = "rtdetr-queries"
    """A row per query: normalized center and size, and class scores. Earlier exports have it."""

    def get_column_count(self, class_count: int) -> int:
        return 6 if self.has_class_index else 4 + (self is OutputLayout.YOLOV5) + class_count

    @property
    def has_class_index(self) -> bool:
        return self in (OutputLayout.END_TO_END, OutputLayout.RTDETR)

    @property
    def is_normalized(self) -> bool:
        return self in (OutputLayout.RTDETR, OutputLayout.RTDETR_QUERIES)

    def to_rows(self, output: Array) -> Array:
        return output.T if self is OutputLayout.YOLOV8 else output

    def parse_scores(self, rows: Array, class_count: int) -> tuple[FloatArray, IndexArray]:
        """Return the score and the index of each row's best class."""
        if self.has_class_index:
            return rows[:, 4].astype(np.float64), rows[:, 5].astype(np.intp)
        scores = rows[:, 4 : self.get_column_count(class_count)].astype(np.float64)
        if self is OutputLayout.YOLOV5:
            scores = scores[:, 1:] * scores[:, :1]
        return scores.max(1), scores.argmax(1)

    def parse_boxes(self, rows: Array, input_size: tuple[int, int]) -> FloatArray:
        """Return (N, 4) corners in pixels of a network input of `input_size` (width, height)."""
        boxes = rows[:, :4].astype(np.float64) * (input_size * 2 if self.is_normalized else 1)
        return boxes if self is OutputLayout.END_TO_END else from_cxcywh(boxes)


# A normalized center or size is at most 1; a corner may lie slightly outside the image.
_MAX_NORMALIZED_COORDINATE = 1.5
_SCORE_TOLERANCE = 1e-3
_STRIDE_SETS = ((8, 16, 32), (8, 16, 32, 64))


def identify_layout(
    outputs: Sequence[Array],
    input_size: tuple[int, int],
    class_count: int,
    metadata: Mapping[str, str],
    has_angle: bool = False,
) -> OutputLayout:
    """Return the one layout that agrees with a model's `outputs` for a probe image.

    The shape alone is ambiguous: six columns may be YOLOv5 with one class, RT-DETR with two, or any
    end-to-end model. Raises `ValueError` if no layout or several layouts agree.
    """
    layouts = []
    if outputs[0].ndim == 3:
        output = outputs[0][0].astype(np.float64).round(6)
        extra_count = count_prototypes(outputs) + has_angle
        layouts = [
            layout
            for layout in OutputLayout
            if layout.to_rows(output).shape[1] == layout.get_column_count(class_count) + extra_count
            and _has_valid_values(layout, layout.to_rows(output), class_count)
            and _has_valid_source(layout, output, input_size, class_count, metadata)
        ]
    if layouts == [OutputLayout.RTDETR, OutputLayout.RTDETR_QUERIES]:
        return OutputLayout.RTDETR  # The last column is integral, which sigmoid scores are not.
    if len(layouts) != 1:
        shapes = ", ".join(str(tuple(output.shape)) for output in outputs)
        raise ValueError(
            f"its output, of shape {shapes}, is not that of a YOLO or RT-DETR detector with"
            f" a class count of {class_count}; check the class names, or export it again"
        )
    return layouts[0]


def count_prototypes(outputs: Sequence[Array]) -> int:
    """Return the mask prototype count of a segmenter's batched `outputs`, or 0 for a detector."""
    return outputs[1].shape[1] if len(outputs) == 2 and outputs[1].ndim == 4 else 0


def _has_valid_values(layout: OutputLayout, rows: Array, class_count: int) -> bool:
    scores = rows[:, 4 : 5 if layout.has_class_index else layout.get_column_count(class_count)]
    if (np.abs(scores - 0.5) > 0.5 + _SCORE_TOLERANCE).any():
        return False
    if layout.has_class_index and not np.isin(rows[:, 5], range(class_count)).all():
        return False
    # An export with NMS returns zeros if it detects nothing.
    is_normalized = 0 < np.abs(rows[:, :4]).max(initial=0) <= _MAX_NORMALIZED_COORDINATE
    return bool(is_normalized) == layout.is_normalized


def _has_valid_source(
    layout: OutputLayout,
    output: Array,
    input_size: tuple[int, int],
    class_count: int,
    metadata: Mapping[str, str],
) -> bool:
    """Separate YOLOv5 from end-to-end models and from YOLOX, by exporter and anchor count."""
    width, height = input_size
    cell_counts = [sum(width // s * (height // s) for s in strides) for strides in _STRIDE_SETS]
    is_yolov5 = (
        metadata.get("det_type", "").strip('"').startswith(("YOLO_v5", "YOLO_v6"))
        or len(output) / 3 in cell_counts
        # YOLOv5's exporter writes only these two keys.
        or ({"stride", "names"} <= metadata.keys() and "task" not in metadata)
    )
    if layout is OutputLayout.END_TO_END:
        return not is_yolov5 or class_count > 1
    if layout is OutputLayout.YOLOV5 and not is_yolov5:
        # YOLOv6 has a constant objectness. YOLOX has the same shape, but takes BGR from 0 to 255.
        if len(output) in cell_counts:
            return bool((output[:, 4] == 1).all())
        return "task" not in metadata and bool((output[:, 5] % 1).any())
    return True
