"""Grouping of related images, which would leak data if they were in different splits."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import shapely

from uavcv.core.boxes import BoolArray, FloatArray, IndexArray
from uavcv.core.cache import hash_file
from uavcv.core.disjoint_set import DisjointSet
from uavcv.core.errors import UavcvError
from uavcv.core.forks import map_images
from uavcv.core.jobs import ProgressCallback
from uavcv.datasets.lineage import Lineage, parse_lineages
from uavcv.datasets.similarity import ImageFeatures, find_candidate_pairs, is_same_scene
from uavcv.imagery.files import open_image
from uavcv.labels.dataset import Sample
from uavcv.labels.path_groups import find_group_keys

REASONS = {
    "file": "are the same image",
    "copy": "are copies of one image",
    "photo": "are parts of a photo that overlaps another",
    "group": "are in one --group",
    "pixels": "show the same ground",
    "overlap": "overlap",
}
_GEOGRAPHIC_PLANE = "/"
_INSET_SIGNS = np.array([1, 1, -1, -1])
_VERIFICATION_ROUNDS = 4

type _Pair = tuple[int, int, bool]
"""Two image indices, and whether one image is mirrored."""


class Link(NamedTuple):
    a: int
    b: int
    reason: str


class _Footprint(NamedTuple):
    plane: str
    """The coordinate system: `_GEOGRAPHIC_PLANE`, or the name of the parent image."""
    inner: FloatArray
    outer: FloatArray
    """(4, 2) corners. `inner` is slightly inset and `outer` slightly expanded."""
    is_photo: bool = False
    photo: tuple[float, ...] | None = None
    """For a tile of a photo, the geographic corners of the whole photo."""


@dataclass(frozen=True)
class SampleGroups:
    links: list[Link]
    """Pairs of images that must be in the same split."""
    overlaps: IndexArray
    """(M, 2) pairs with overlapping footprints, which can be separated by dropping one image."""
    sites: IndexArray
    """The index of each image's site: a mosaic, a flight or another connected component."""
    planes: IndexArray
    corners: FloatArray
    """(N, 4, 2) image corners, in the coordinates of each image's plane."""
    is_photo: BoolArray

    @classmethod
    def from_samples(
        cls,
        samples: Sequence[Sample],
        group_pattern: str | None = None,
        match_pixels: bool = True,
        jobs: int = 1,
        on_progress: ProgressCallback = lambda name, done, total: None,
        known_links: Sequence[Link] = (),
    ) -> Self:
        """Group samples by footprint, file name and content.

        Args:
            group_pattern: A regular expression on paths, or `folder` to group by directory.
            match_pixels: If True, also compare image features.
        """
        origins = parse_lineages(samples)
        footprints = list(
            map_images(
                lambda pair: _compute_footprint(*pair), [*zip(samples, origins, strict=True)], jobs
            )
        )
        links, parts = _link_photo_parts(footprints)
        geographic_plane, *plane_ids = np.unique(
            [_GEOGRAPHIC_PLANE, *(footprint.plane for footprint in footprints)], return_inverse=True
        )[1]
        planes, match_planes = np.array([plane_ids] * 2, np.intp)
        match_planes[parts] = geographic_plane  # Skip pixel matching where the locations are known.
        links += known_links
        links += _link_equal_keys((lineage.original for lineage in origins), "copy")
        links += (
            _link_equal_keys(find_group_keys(samples, group_pattern), "group")
            if group_pattern
            else []
        )
        file_links = _link_equal_keys(_hash_contents(samples), "file")
        duplicate_indices = {link.b for link in file_links}
        features = (
            _extract_features(samples, duplicate_indices, jobs, on_progress)
            if match_pixels and len(set(match_planes)) > 1
            else None
        )
        links = [
            link for link in file_links if not (features and features[link.a].is_uniform)
        ] + links
        links += (
            _link_similar_images(features, match_planes, DisjointSet(len(samples), links), jobs)
            if features
            else []
        )
        inner, outer = (
            np.array([getattr(footprint, side) for footprint in footprints]).reshape(-1, 4, 2)
            for side in ("inner", "outer")
        )
        roots = _link_equal_keys((lineage.root for lineage in origins), "")
        sites = DisjointSet(
            len(samples), [*links, *roots, *_find_intersecting_pairs(outer, planes).tolist()]
        ).labels
        is_photo = np.array([footprint.is_photo for footprint in footprints], bool)
        return cls(links, _find_intersecting_pairs(inner, planes), sites, planes, inner, is_photo)

    @property
    def groups(self) -> IndexArray:
        """The index of each image's connected component under `links`."""
        return DisjointSet(len(self.sites), self.links).labels

    def select_regions(self, image_indices: IndexArray, boxes: FloatArray) -> Self:
        """Return the grouping of image regions. `boxes` are fractions of the image size."""
        x, y = boxes[:, [0, 2, 2, 0]], boxes[:, [1, 1, 3, 3]]
        bilinear_weights = np.stack([(1 - x) * (1 - y), x * (1 - y), x * y, (1 - x) * y], axis=2)
        corners = bilinear_weights @ self.corners[image_indices]
        planes, groups = self.planes[image_indices], self.groups
        is_linked = np.bincount(groups)[groups] > 1
        keys = (groups[index] if is_linked[index] else None for index in image_indices)
        sites = np.unique(self.sites[image_indices], return_inverse=True)[1]
        links, is_photo = _link_equal_keys(keys, "group"), self.is_photo[image_indices]
        return type(self)(
            links, _find_intersecting_pairs(corners, planes), sites, planes, corners, is_photo
        )


def _compute_footprint(sample: Sample, origin: Lineage) -> _Footprint:
    def compute_corners(margin: float) -> FloatArray:
        box = np.array([0, 0, *(sample.size or (1, 1))]) + margin * _INSET_SIGNS
        return box[[[0, 1], [2, 1], [2, 3], [0, 3]]]

    photo = None
    with suppress(UavcvError), open_image(Path(str(sample.image))) as image:
        photo = image.metadata.photo
        if georef := image.georef:
            return _Footprint(
                _GEOGRAPHIC_PLANE,
                georef.to_lonlat(compute_corners(0.3)),
                georef.to_lonlat(compute_corners(-1)),
            )
        if (
            image.camera
            and (ring := image.camera.estimate_footprint(image.width, image.height)) is not None
        ):
            return _Footprint(_GEOGRAPHIC_PLANE, ring, ring, is_photo=True)
    return _Footprint(
        origin.parent,
        compute_corners(0.3) + origin.offset,
        compute_corners(-1) + origin.offset,
        photo=photo,
    )


def _link_photo_parts(footprints: list[_Footprint]) -> tuple[list[Link], list[int]]:
    """Link the tiles of each photo that overlaps another. The first tile represents the photo.

    Modifies `footprints` in place, and returns the links and the tile indices.
    """
    rings = [
        footprint.photo or (tuple(footprint.inner.round(7).ravel()) if footprint.is_photo else None)
        for footprint in footprints
    ]
    unique_rings = list(dict.fromkeys(filter(None, rings)))
    pairs = _find_intersecting_pairs(
        np.reshape(unique_rings, (-1, 4, 2)), np.zeros(len(unique_rings), np.intp)
    )
    overlapping_rings = {unique_rings[index] for index in np.unique(pairs)}
    links = _link_equal_keys(
        (ring if ring in overlapping_rings else None for ring in rings), "photo"
    )
    parts = [
        index for index, footprint in enumerate(footprints) if footprint.photo in overlapping_rings
    ]
    linked_indices = {link.b for link in links}
    for index in parts:
        ring = np.reshape(rings[index] or (), (4, 2))
        footprints[index] = _Footprint(
            f"/{index}" if index in linked_indices else _GEOGRAPHIC_PLANE, ring, ring, is_photo=True
        )
    return links, parts


def _find_intersecting_pairs(corners: FloatArray, planes: IndexArray) -> IndexArray:
    """Return the (M, 2) index pairs that are on the same plane and intersect."""
    pairs = [np.empty((0, 2), np.intp)]
    order = np.argsort(planes, kind="stable")
    for members in np.split(order, np.flatnonzero(np.diff(planes[order])) + 1):
        if len(members) > 1:
            shapes = shapely.polygons(corners[members])
            a, b = shapely.STRtree(shapes).query(shapes, predicate="intersects")
            pairs.append(np.column_stack([members[a[a < b]], members[b[a < b]]]))
    return np.vstack(pairs)


def _link_equal_keys(keys: Iterable[Hashable], reason: str) -> list[Link]:
    """Link the first index of each key, except None, to its later indices."""
    first_indices: dict[Hashable, int] = {}
    pairs = (
        (first_indices.setdefault(key, index), index)
        for index, key in enumerate(keys)
        if key is not None
    )
    return [Link(first, index, reason) for first, index in pairs if first != index]


def _hash_contents(samples: Sequence[Sample]) -> list[str | None]:
    """Hash each file whose size equals another's. Other files get None."""
    paths = [Path(str(sample.image)) for sample in samples]
    by_size = defaultdict(list)
    for path in filter(Path.is_file, paths):
        by_size[path.stat().st_size].append(path)
    digests = {
        path: hash_file(path)
        for same_size in by_size.values()
        if len(same_size) > 1
        for path in same_size
    }
    return [digests.get(path) for path in paths]


def _extract_features(
    samples: Sequence[Sample], skipped_indices: set[int], jobs: int, on_progress: ProgressCallback
) -> list[ImageFeatures]:
    def extract_one(index: int) -> ImageFeatures:
        sample = samples[index]
        # Fall back to band 1 if the RGB bands are ambiguous.
        for bands in () if index in skipped_indices else (None, (1,)):
            with suppress(UavcvError), open_image(Path(str(sample.image)), bands) as image:
                return ImageFeatures.from_image(image)
        return ImageFeatures.from_gray(np.zeros((1, 1), np.uint8))

    features = []
    for entry in map_images(extract_one, range(len(samples)), jobs):
        features.append(entry)
        on_progress("comparing", len(features), len(samples))
    return features


def _link_similar_images(
    features: list[ImageFeatures], planes: IndexArray, components: DisjointSet, jobs: int
) -> list[Link]:
    """Verify the candidate pairs that would connect two components.

    Each round but the last verifies only a spanning forest, which makes most others redundant.
    """

    def verify_pair(pair: _Pair) -> bool:
        return is_same_scene(features[pair[0]], features[pair[1]], pair[2])

    links, candidates = [], list(find_candidate_pairs(features, planes, jobs))
    for remaining_rounds in reversed(range(_VERIFICATION_ROUNDS)):
        forest, selected, deferred = deepcopy(components), list[_Pair](), list[_Pair]()
        for a, b, mirrored in candidates:
            if not components.is_connected(a, b):
                is_selected = forest.union(a, b) or not remaining_rounds
                (selected if is_selected else deferred).append((a, b, mirrored))
        matches = compress(selected, list(map_images(verify_pair, selected, jobs)))
        links += [Link(a, b, "pixels") for a, b, _ in matches if components.union(a, b)]
        candidates = deferred
    return links
