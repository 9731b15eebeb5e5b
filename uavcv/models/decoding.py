"""Decoding of network outputs to detections, in float32 and only above the score threshold."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray

from uavcv.core import oriented_boxes
from uavcv.core.boxes import BoolArray, FloatArray, IndexArray
from uavcv.core.model_card import ModelCard
from uavcv.core.polygons import GeometryArray
from uavcv.models.components import decode_components
from uavcv.models.layouts import OutputLayout, count_prototypes

Float32Array = NDArray[np.float32]
AngleEncoding = Literal["radians", "logit"]
"""The sigmoid of a logit spans -45 to 135 degrees. YOLO26 predicts radians directly."""

_PEAK_KERNEL = np.ones((3, 3), np.uint8)


class Candidates(NamedTuple):
    boxes: FloatArray
    scores: FloatArray
    class_ids: IndexArray
    polygons: GeometryArray | None = None
    mask_weights: Float32Array | None = None
    """The coefficients of the mask prototypes. None once `polygons` is computed."""
    corners: FloatArray | None = None
    """The (N, 4, 2) corners of oriented boxes, whose bounds are `boxes`."""

    def select(self, rows: IndexArray | BoolArray) -> Candidates:
        return Candidates._make(None if column is None else column[rows] for column in self)

    @staticmethod
    def concatenate(parts: Sequence[Candidates]) -> Candidates:
        if not (parts := [part for part in parts if len(part.scores)]):
            return Candidates(np.empty((0, 4)), np.empty(0), np.empty(0, np.intp))
        columns = zip(*parts, strict=True)
        return Candidates._make(None if c[0] is None else np.concatenate(c) for c in columns)


CandidateFilter = Callable[[Candidates], Candidates]
"""Filters candidates before their polygons are computed."""


class ScoreThresholds(NamedTuple):
    min_score: float
    """The minimum score of any anchor."""
    min_peak_score: float = 1.0
    """The minimum score of an anchor that is a 3 x 3 local maximum."""


def _apply_sigmoid(values: Float32Array) -> Float32Array:
    return np.float32(0.5) * (1 + np.tanh(np.float32(0.5) * values))


class ConvLayer(NamedTuple):
    """A convolution of stride 1 with zero padding, as a matrix over its flattened patches."""

    weights: Float32Array
    bias: Float32Array
    kernel_size: int
    has_activation: bool
    """Whether SiLU follows."""


def apply_sparse_layers(
    layers: Sequence[ConvLayer], features: Float32Array, positions: IndexArray
) -> Float32Array:
    """Evaluate `layers` on (row, column, channel) `features`, only at the flat `positions`."""
    height, width = features.shape[:2]
    rows, columns = np.divmod(positions, width)
    if not layers:
        return features[rows, columns]
    *previous_layers, layer = layers
    row_offsets, column_offsets = np.divmod(np.arange(layer.kernel_size**2), layer.kernel_size)
    rows = rows[:, None] + row_offsets - layer.kernel_size // 2
    columns = columns[:, None] + column_offsets - layer.kernel_size // 2
    is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    input_positions, lookup = np.unique((rows * width + columns)[is_inside], return_inverse=True)
    inputs = apply_sparse_layers(previous_layers, features, input_positions)
    taps = np.full(
        is_inside.shape, len(input_positions)
    )  # One row past the inputs: the zero padding.
    taps[is_inside] = lookup
    patches = np.vstack([inputs, np.zeros_like(inputs[:1])]).take(taps, axis=0)
    values = patches.reshape(len(positions), -1) @ layer.weights + layer.bias
    return values * _apply_sigmoid(values) if layer.has_activation else values


@dataclass(frozen=True)
class DetectionHead:
    branches: list[list[ConvLayer]]
    """For each level, the final layers of its box branch. Empty if the graph decodes the boxes."""
    class_count: int
    extra_branches: list[list[ConvLayer]] = field(default_factory=list)
    """For each level, the final layers of its mask coefficient branch, or of its angle branch."""
    layout: OutputLayout | None = None
    """That of a graph that decodes the boxes. None is either layout of Ultralytics' YOLO models."""
    angle_encoding: AngleEncoding | None = None
    """None unless the boxes are oriented."""

    @classmethod
    def from_card(cls, card: ModelCard) -> Self:
        """Return the head of a graph that decodes its own boxes."""
        layout = OutputLayout(card.layout) if card.layout else None
        return cls([], len(card.classes), [], layout, "radians" if card.task == "obb" else None)

    def decode(
        self,
        outputs: Sequence[Float32Array],
        input_size: tuple[int, int],
        thresholds: ScoreThresholds,
        filter_candidates: CandidateFilter,
    ) -> Candidates:
        """Return candidates with their best class, in pixels of an input of (width, height).

        The outputs are each level's class logits, then the input of each of `branches` and
        `extra_branches`, then a segmenter's prototypes. Without `branches`, the first output is
        a table of candidates, or a probability map for each class.
        """
        arrays, height = [output[0] for output in outputs], input_size[1]
        if not self.branches and arrays[0].ndim == 3:
            candidates = Candidates(*decode_components(arrays[0], input_size))
            return filter_candidates(candidates.select(candidates.scores >= min(thresholds)))
        if not (level_count := len(self.branches)):
            mask_count = count_prototypes(outputs)
            prototypes = arrays[1].transpose(1, 2, 0) if mask_count else None
            candidates = self._parse_output(arrays[0], mask_count, input_size, min(thresholds))
        else:
            prototypes = arrays[-1] if self.extra_branches and not self.angle_encoding else None
            branch_inputs = list(
                zip(self.branches + self.extra_branches, arrays[level_count:], strict=False)
            )
            candidates = Candidates.concatenate(
                [
                    _decode_level(
                        arrays[level],
                        branch_inputs[level::level_count],
                        height,
                        thresholds,
                        self.angle_encoding,
                    )
                    for level in range(level_count)
                ]
            )
        candidates = filter_candidates(candidates)
        return candidates if prototypes is None else add_polygons(candidates, prototypes, height)

    def _parse_output(
        self, output: Float32Array, mask_count: int, input_size: tuple[int, int], min_score: float
    ) -> Candidates:
        extra_count = mask_count + bool(self.angle_encoding)
        has_anchor_columns = len(output) == 4 + self.class_count + extra_count
        layout = self.layout or (
            OutputLayout.YOLOV8 if has_anchor_columns else OutputLayout.END_TO_END
        )
        rows = layout.to_rows(output)
        if rows.shape[1:] != (layout.get_column_count(self.class_count) + extra_count,):
            raise ValueError(f"its output, of shape {output.shape}, is not a YOLO detector's")
        scores, class_ids = layout.parse_scores(rows, self.class_count)
        is_kept = (scores >= min_score) & (scores > 0)
        rows, scores, class_ids = rows[is_kept], scores[is_kept], class_ids[is_kept]
        if (class_ids >= self.class_count).any():
            raise ValueError(
                f"it predicts class {class_ids.max()}, but has {self.class_count} class names;"
                " pass all of them to --classes"
            )
        if self.angle_encoding:  # Both layouts start with the center and the size.
            corners = oriented_boxes.from_cxcywhr(rows[:, [0, 1, 2, 3, -1]].astype(np.float64))
            return _build_oriented_candidates(corners, scores, class_ids)
        weights = rows[:, -mask_count:].astype(np.float32) if mask_count else None
        return Candidates(layout.parse_boxes(rows, input_size), scores, class_ids, None, weights)


def _build_oriented_candidates(
    corners: FloatArray, scores: FloatArray, class_ids: IndexArray
) -> Candidates:
    return Candidates(oriented_boxes.get_corner_bounds(corners), scores, class_ids, corners=corners)


def add_polygons(candidates: Candidates, prototypes: Float32Array, height: int) -> Candidates:
    """Replace the mask weights with polygons, for a network input of `height` pixels."""
    if candidates.mask_weights is None:
        return candidates
    from uavcv.models.masks import decode_polygons  # Deferred: boxes need no contours.

    shapes = decode_polygons(
        candidates.mask_weights, prototypes, candidates.boxes, height / len(prototypes)
    )
    return candidates._replace(polygons=shapes, mask_weights=None).select(shapely.area(shapes) > 0)


def _decode_level(
    logits: Float32Array,
    branches: Sequence[tuple[list[ConvLayer], Float32Array]],
    height: int,
    thresholds: ScoreThresholds,
    angle_encoding: AngleEncoding | None,
) -> Candidates:
    flat_logits = logits.reshape(-1, logits.shape[2])
    scores = _apply_sigmoid(flat_logits.max(axis=1).astype(np.float32))
    is_peak = scores >= cv2.dilate(scores.reshape(logits.shape[:2]), _PEAK_KERNEL).ravel()
    positions = np.flatnonzero(
        (scores >= thresholds.min_score) | (is_peak & (scores >= thresholds.min_peak_score))
    )
    if not len(positions):
        return Candidates.concatenate([])
    distances, *extras = (
        apply_sparse_layers(*branch, positions).astype(np.float32) for branch in branches
    )
    if (
        bin_count := distances.shape[1] // 4
    ) > 1:  # Each distance is the mean of a distribution over bins.
        distances = distances.reshape(-1, 4, bin_count)
        weights = np.exp(distances - distances.max(axis=2, keepdims=True))
        distances = weights @ np.arange(bin_count, dtype=np.float32) / weights.sum(axis=2)
    anchors = np.stack(np.divmod(positions, logits.shape[1])[::-1], axis=1) + 0.5
    stride = height / len(logits)
    boxes = np.hstack([anchors - distances[:, :2], anchors + distances[:, 2:]]) * stride
    scores_and_class_ids = scores[positions].astype(np.float64), flat_logits[positions].argmax(1)
    if not angle_encoding:
        return Candidates(boxes, *scores_and_class_ids, mask_weights=next(iter(extras), None))
    values = extras[0][:, 0]
    angles = (_apply_sigmoid(values) - 0.25) * np.pi if angle_encoding == "logit" else values
    pivots = anchors[:, None] * stride  # The distances are along the rotated axes.
    offsets = oriented_boxes.rotate_points(
        oriented_boxes.from_boxes(boxes) - pivots, angles.astype(float)
    )
    return _build_oriented_candidates(offsets + pivots, *scores_and_class_ids)
