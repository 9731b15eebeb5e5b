"""Check each photo's recorded yaw against overlapping photos, one photo at a time.

Matched features give the direction from one camera to the other in the image, and GPS gives it
on the ground. The angle between the two is the yaw error. Each pair's estimate is a complex number:
its phase is the counterclockwise correction, and its modulus is 1 / variance in radians (a von
Mises likelihood). Estimates add, and the rotation between two images transfers them to the next.
"""

import cmath
import math
from bisect import bisect_left
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from uavcv.core.errors import UavcvError
from uavcv.ground.camera_model import CameraModel
from uavcv.ground.photo_features import Features, Photo, extract_coarse_features
from uavcv.ground.poses import PoseOverrides
from uavcv.ground.tie_points import match_features
from uavcv.imagery.camera import Camera
from uavcv.imagery.files import is_image, open_image

_MAX_CACHED_PHOTOS, _MAX_REFERENCES, _MAX_ESTIMATES = 64, 4, 32
_MAX_CACHED_POSES = 1024
# The positions of the files that are tried, relative to the photo's in its sorted directory.
_SIBLING_OFFSETS = (-1, 1, -2, 2)
# Natural logarithms of likelihood ratios: 4 and 3 standard deviations.
_MIN_LOG_RATIO_TO_CORRECT, _MIN_LOG_RATIO_TO_CONFIRM = 8, 4.5
_MIN_CORRECTION = math.radians(15)
_SUFFICIENT_PRECISION = math.radians(8) ** -2
# Near the nadir, yaw and roll share an axis, and DJI cameras may record either 180 degrees off.
_DJI_MAKES, _MAX_NADIR_PITCH = ("DJI", "Hasselblad"), -80


@dataclass
class _Reference:
    photo: Photo
    """With the recorded yaw, over flat ground, in meters from its own camera."""
    estimates: dict[frozenset[Path], complex] = field(default_factory=dict)
    """Keyed by photo pair, so that no pair is counted twice."""
    is_contradicted: bool = False
    """Whether its recorded yaw disagrees with that of an overlapping photo."""

    @cached_property
    def features(self) -> Features | None:
        with suppress(UavcvError):  # An unreadable photo confirms nothing.
            return extract_coarse_features(self.photo)
        return None

    @property
    def estimate(self) -> complex:
        return sum(self.estimates.values(), 0j)

    def get_baseline(self, other: _Reference) -> complex:
        """Return the other camera's GPS position as east + north * 1j, in meters."""
        return complex(*self.photo.enu_frame.to_meters(np.array(other.position)))

    @property
    def position(self) -> tuple[float, float]:
        return self.photo.enu_frame.longitude, self.photo.enu_frame.latitude

    @cached_property
    def radius_m(self) -> float:
        center, radius_m = self.photo.footprint_circle
        return radius_m + math.hypot(*center)


class YawChecker:
    """Yaw validation against earlier photos, then adjacent files. It never blocks on input."""

    def __init__(self, pose_overrides: PoseOverrides) -> None:
        self._pose_overrides = pose_overrides
        self._references = OrderedDict[Path, _Reference]()
        self._listing: list[Path] = []
        self._load_sibling_model = lru_cache(_MAX_CACHED_POSES)(self._load_camera_model)

    def check_yaw(self, path: Path, camera_model: CameraModel) -> CameraModel:
        """Return a copy with `yaw_check` set, and its yaw corrected if the evidence suffices."""
        if not (target := self._get_reference(path, camera_model)):
            return camera_model
        earlier = [candidate for candidate in self._references.values() if candidate is not target]
        self._add_estimates(target, earlier)
        if _classify_estimate(target.estimate) is None:
            siblings = self._load_siblings(path)
            tried = {candidate.photo.path for candidate in _select_overlapping(target, earlier)}
            self._add_estimates(
                target, [candidate for candidate in siblings if candidate.photo.path not in tried]
            )
        return _apply_estimate(camera_model, target)

    def _get_reference(self, path: Path, camera_model: CameraModel) -> _Reference | None:
        photo = _create_photo(
            path, camera_model.camera, camera_model.size, camera_model.orientation
        )
        cached = self._references.pop(path, None)
        if photo.camera_model.footprint is None:
            return None
        if not cached or cached.photo.camera_model.camera != camera_model.camera:
            cached = _Reference(photo)
        self._references[path] = cached
        if len(self._references) > _MAX_CACHED_PHOTOS:
            self._references.popitem(last=False)
        return cached

    def _load_siblings(self, path: Path) -> list[_Reference]:
        following = self._listing[bisect_left(self._listing, path) :][: max(_SIBLING_OFFSETS) + 1]
        if following[: -max(_SIBLING_OFFSETS)] != [path]:  # It is new, or others may have arrived.
            self._listing = sorted({path, *filter(is_image, path.parent.glob(f"*{path.suffix}"))})
        paths = self._listing
        indices = (bisect_left(paths, path) + offset for offset in _SIBLING_OFFSETS)
        siblings: list[_Reference | None] = []
        for sibling_path in (paths[index] for index in indices if 0 <= index < len(paths)):
            if reference := self._references.get(sibling_path):
                self._references.move_to_end(sibling_path)
                siblings.append(reference)
                continue
            with suppress(UavcvError):
                camera_model = self._load_sibling_model(sibling_path)
                siblings.append(self._get_reference(sibling_path, camera_model))
        return list(filter(None, siblings))

    def _load_camera_model(self, path: Path) -> CameraModel:
        with open_image(path) as image:
            return self._pose_overrides.build_camera_model(image)

    def _add_estimates(self, target: _Reference, candidates: list[_Reference]) -> None:
        for reference in _select_overlapping(target, candidates):
            _match_pair(target, reference)
            if abs(target.estimate) > _SUFFICIENT_PRECISION:
                break


@lru_cache(_MAX_CACHED_POSES)
def _create_photo(path: Path, camera: Camera, size: tuple[int, int], orientation: int) -> Photo:
    """Return a shared `Photo` over flat ground, whose footprint is then computed only once."""
    flat_model = CameraModel(camera, size, orientation)
    return Photo(path, flat_model, flat_model.enu_frame)


def _select_overlapping(target: _Reference, candidates: list[_Reference]) -> list[_Reference]:
    """Return the nearest candidates that may overlap `target` at some yaw."""
    positions = np.reshape([candidate.position for candidate in candidates], (-1, 2))
    distances = np.hypot(*target.photo.enu_frame.to_meters(positions).T)
    overlapping = [
        candidates[index]
        for index in np.argsort(distances, kind="stable")
        if distances[index] < 0.8 * (target.radius_m + candidates[index].radius_m)
    ]
    return overlapping[:_MAX_REFERENCES]


def _match_pair(target: _Reference, reference: _Reference) -> None:
    """Add the pair's own estimate and those of `reference` to `target.estimates`."""
    if not (reference.features and target.features):
        return
    gsd_m = max(reference.photo.gsd_m, target.photo.gsd_m)
    if not (
        tie_points := match_features((0, 1), reference.features, target.features, gsd_m, math.inf)
    ):
        return
    rotation, image_baseline = (complex(*tie_points.similarity[:, column]) for column in (0, 2))
    gps_baseline = target.get_baseline(reference)
    std_m = math.hypot(
        reference.photo.camera_model.nadir_error_m, target.photo.camera_model.nadir_error_m
    )
    length_error_m = abs(abs(gps_baseline) - abs(image_baseline))
    if length_error_m > 3 * std_m + 0.3 * abs(gps_baseline):
        return  # No yaw explains this match.
    std_m = max(std_m, length_error_m)
    to_target = abs(rotation) / rotation
    estimates = {pair: value * to_target for pair, value in reference.estimates.items()}
    estimates |= target.estimates
    pair = frozenset((target.photo.path, reference.photo.path))
    estimates[pair] = gps_baseline * image_baseline.conjugate() / std_m**2
    target.estimates = dict(list(estimates.items())[-_MAX_ESTIMATES:])
    target.is_contradicted |= abs(cmath.phase(rotation)) > math.pi / 4


def _classify_estimate(estimate: complex) -> str | None:
    """Return `corrected`, `confirmed`, or None if the estimate is too imprecise for either."""
    is_large = abs(cmath.phase(estimate)) > _MIN_CORRECTION
    if is_large and abs(estimate) - estimate.real > _MIN_LOG_RATIO_TO_CORRECT:
        return "corrected"
    return "confirmed" if 2 * estimate.real > _MIN_LOG_RATIO_TO_CONFIRM else None


def _apply_estimate(camera_model: CameraModel, target: _Reference) -> CameraModel:
    camera, estimate = camera_model.camera, target.estimate
    if not (status := _classify_estimate(estimate)):
        is_dji = (camera.model or "").startswith(_DJI_MAKES)
        is_suspect = target.is_contradicted or (is_dji and (camera.pitch or 0) < _MAX_NADIR_PITCH)
        return _replace_yaw(camera_model, 0, "unconfirmed", 180 if is_suspect else 0)
    measured = -math.degrees(cmath.phase(estimate))
    if status == "confirmed":
        return _replace_yaw(camera_model, 0, status, abs(measured))
    std = math.degrees(abs(estimate) ** -0.5)
    # A compass that is exactly reversed is more precise than a short baseline.
    if (residual := 180 - abs(measured)) < 2 * std:
        return _replace_yaw(camera_model, 180, status, residual)
    return _replace_yaw(camera_model, round(measured, 2), status, std)


def _replace_yaw(
    camera_model: CameraModel, correction: float, status: str, error_deg: float
) -> CameraModel:
    camera = camera_model.camera
    if correction:
        camera = replace(camera, yaw=round(((camera.yaw or 0) + correction + 180) % 360 - 180, 4))
    quality = replace(
        camera_model.quality,
        yaw_check=status,
        yaw_correction=correction or None,
        yaw_error=round(error_deg, 1) or None,
    )
    return CameraModel(
        camera, camera_model.size, camera_model.orientation, camera_model.dem, quality
    )
