"""Merging of duplicate detections across tile boundaries.

Detections from two tiles are compared only within the tiles' intersection, where a fragment has a
high IoU with its complete object and a neighboring object does not. A group of matches takes the
geometry of its best unclipped detection or, if all are clipped, their union. Its score is the
group's maximum. Oriented boxes are compared as polygons, and a union is refitted as a rectangle.
"""

from collections.abc import Sequence

import numpy as np
import shapely

from uavcv.core.boxes import (
    BoolArray,
    FloatArray,
    IndexArray,
    clip_boxes,
    compute_iou,
    find_intersecting_pairs,
    get_box_centers,
    get_box_sizes,
    match_greedily,
)
from uavcv.core.disjoint_set import DisjointSet
from uavcv.core.oriented_boxes import fit_corners
from uavcv.core.polygons import GeometryArray, compute_intersection_areas
from uavcv.imagery.windows import Tile
from uavcv.models.decoding import Candidates

# The minimum IoU of a match, within the intersection of the two tiles.
_MATCH_IOU = 0.4
# A clipped polygon with this fraction inside another tile's is a fragment, such as an arm of a U.
_FRAGMENT_OVERLAP = 0.7
# A box is clipped if it ends this close to a tile's edge: pixels, plus a fraction of its size.
_EDGE_PX, _EDGE_FRACTION = 2.0, 0.03
_INWARD = np.array([1, 1, -1, -1])


def merge_tile_detections(
    tile_results: Sequence[tuple[Tile, Candidates]], width: int, height: int
) -> Candidates:
    """Merge the candidates of all tiles, which are in the pixel coordinates of the full image."""
    candidates = Candidates.concatenate([tile_candidates for _, tile_candidates in tile_results])
    if not len(candidates.scores):
        return candidates
    tile_indices = np.repeat(
        np.arange(len(tile_results)),
        [len(tile_candidates.scores) for _, tile_candidates in tile_results],
    )
    windows = np.array([tile.window for tile, _ in tile_results], np.float64)[tile_indices]
    cores = np.array([tile.core for tile, _ in tile_results], np.float64)[tile_indices]
    margin = _EDGE_PX + _EDGE_FRACTION * np.tile(get_box_sizes(candidates.boxes), 2)
    at_edge = (candidates.boxes - windows) * _INWARD < margin
    is_clipped = (at_edge & (windows != [0, 0, width, height])).any(axis=1)

    group_ids = _group_detections(candidates, tile_indices, windows, cores, is_clipped)
    # Sort each group with unclipped detections first, then by score. The first represents it.
    order = np.lexsort((-candidates.scores, is_clipped, group_ids))
    starts = np.flatnonzero(np.diff(group_ids[order], prepend=-1))
    representatives, boxes = order[starts], candidates.boxes[order]
    union = np.hstack(
        [np.minimum.reduceat(boxes[:, :2], starts), np.maximum.reduceat(boxes[:, 2:], starts)]
    )
    merged = Candidates(
        np.where(is_clipped[representatives, None], union, candidates.boxes[representatives]),
        np.maximum.reduceat(candidates.scores[order], starts),
        candidates.class_ids[representatives],
        None
        if candidates.polygons is None
        else _merge_polygons(candidates.polygons[order], starts, is_clipped[representatives]),
    )
    stops = np.append(starts[1:], len(order))
    is_singleton = stops - starts == 1
    if candidates.corners is not None and candidates.polygons is not None:
        corners = candidates.corners[representatives]
        for index in np.flatnonzero(is_clipped[representatives] & ~is_singleton):
            rows = order[starts[index] : stops[index]]
            corners[index] = _fit_fragments(candidates.polygons[rows], cores[rows])
        merged = merged._replace(corners=corners)
    # Keep an unmatched fragment only if its center is in its tile's core. Elsewhere, the adjacent
    # tile had more context and detected nothing.
    center, core = get_box_centers(merged.boxes), cores[representatives]
    is_in_core = ((center >= core[:, :2]) & (center < core[:, 2:])).all(axis=1)
    return merged.select(is_in_core | ~is_singleton | ~is_clipped[representatives])


def _fit_fragments(fragments: GeometryArray, cores: FloatArray) -> FloatArray:
    """Return the rectangle around the largest fragment and the others' parts in their tile's core.

    The box of a small fragment at a tile's corner may have any angle.
    """
    parts = shapely.intersection(fragments, shapely.box(*cores.T))
    union = shapely.union_all([fragments[shapely.area(fragments).argmax()], *parts])
    return fit_corners(np.array([union]))[0]


def _merge_polygons(
    polygons: GeometryArray, starts: IndexArray, is_clipped: BoolArray
) -> GeometryArray:
    """Return each group's first polygon or, if that is clipped, the union of the group."""
    merged = polygons[starts]
    stops = np.append(starts[1:], len(polygons))
    for group_index in np.flatnonzero(is_clipped & (stops - starts > 1)):
        merged[group_index] = shapely.union_all(polygons[starts[group_index] : stops[group_index]])
    return merged


def _group_detections(
    candidates: Candidates,
    tile_indices: IndexArray,
    windows: FloatArray,
    cores: FloatArray,
    is_clipped: BoolArray,
) -> IndexArray:
    """Return a group ID for each box. Detections of the same object share one."""
    # An adjacent tile extends into a core by the width of this tile's own margin.
    exclusive_bounds = 2 * cores - windows
    boundary_indices = np.flatnonzero(
        ((candidates.boxes - exclusive_bounds) * _INWARD < 1).any(axis=1)
    )
    class_ids = candidates.class_ids[boundary_indices]
    a, b = (
        boundary_indices[indices]
        for indices in find_intersecting_pairs(
            candidates.boxes[boundary_indices], candidates.boxes[boundary_indices], (class_ids,) * 2
        )
    )
    a, b = a[tile_indices[a] < tile_indices[b]], b[tile_indices[a] < tile_indices[b]]
    if candidates.polygons is None:
        ious = compute_iou(
            clip_boxes(candidates.boxes[a], windows[b]), clip_boxes(candidates.boxes[b], windows[a])
        )
        containment = np.zeros((2, len(a)))
    else:
        intersection = compute_intersection_areas(candidates.polygons[a], candidates.polygons[b])
        visible_areas = [
            compute_intersection_areas(candidates.polygons[p], shapely.box(*windows[q].T))
            for p, q in ((a, b), (b, a))
        ]
        ious = intersection / np.maximum(visible_areas[0] + visible_areas[1] - intersection, 1e-9)
        containment = intersection / np.maximum(visible_areas, 1e-9)
    ranked_pairs = np.argsort(-ious, kind="stable")[: np.count_nonzero(ious >= _MATCH_IOU)]
    # A detection has at most one match in each other tile.
    match_keys = np.stack(
        [a * (tile_indices[-1] + 1) + tile_indices[b], b * (tile_indices[-1] + 1) + tile_indices[a]]
    )
    matched_pairs = ranked_pairs[match_greedily(*match_keys[:, ranked_pairs])]
    is_fragment = (
        (containment > _FRAGMENT_OVERLAP)
        & is_clipped[[a, b]]
        & ~np.isin(match_keys, match_keys[:, matched_pairs])
    )

    group_ids = np.arange(len(tile_indices))
    members: dict[int, dict[int, int]] = {}  # The boxes of each group, by their window.
    for pair in zip(a[matched_pairs].tolist(), b[matched_pairs].tolist(), strict=True):
        keep, drop = (int(group_ids[box]) for box in pair)
        kept_members, dropped_members = (
            members.setdefault(g, {int(tile_indices[g]): g}) for g in (keep, drop)
        )
        if kept_members.keys().isdisjoint(
            dropped_members
        ):  # Two boxes of one window are two objects.
            group_ids[list(dropped_members.values())] = keep
            kept_members.update(members.pop(drop))
    fragment_pairs = group_ids[np.column_stack([a, b])[is_fragment.any(axis=0)]]
    return (
        DisjointSet(len(group_ids), fragment_pairs.tolist()).labels[group_ids]
        if len(fragment_pairs)
        else group_ids
    )
