"""Write routes to files, in the format that the suffix selects."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import count, takewhile
from pathlib import Path

from uavcv.core.detections import Feature
from uavcv.core.errors import UavcvError, format_names
from uavcv.core.inputs import check_not_input, registry, suspend_tracking
from uavcv.core.output import get_format_suffix, wrap_write_errors, write_atomically
from uavcv.labels.vector import serialize_collection
from uavcv.mission.items import encode_plan, encode_waypoints
from uavcv.mission.route import Route
from uavcv.mission.wpml import DjiModel, encode_kmz

MAVLINK_SUFFIXES = (".plan", ".waypoints")
SUFFIXES = (*MAVLINK_SUFFIXES, ".kmz", ".geojson")
_MANIFEST_VERSION = 1


def iter_route_features(routes: Sequence[Route]) -> Iterator[Feature]:
    """Yield a LineString feature for each flight, followed by a Point for each waypoint."""
    for flight, route in enumerate(routes, 1):
        common_properties = {"flight": flight, "height_m": route.height_m}
        route_properties = {
            "speed_m_s": route.speed_m_s,
            "length_m": round(sum(route.leg_lengths_m), 1),
            "photos": route.photo_count,
        }
        locations = route.locations
        yield _build_feature(
            "LineString", locations, {"kind": "route", **common_properties, **route_properties}
        )
        for index, waypoint in enumerate(route.waypoints):
            waypoint_properties = {
                "index": index,
                "photo": waypoint.takes_photo,
                "photo_every_m": waypoint.trigger_distance_m,
                **waypoint.properties,
            }
            point_properties = {"kind": "waypoint", **common_properties, **waypoint_properties}
            yield _build_feature("Point", waypoint.location, point_properties)


def _build_feature(
    geometry_type: str, coordinates: object, properties: dict[str, object]
) -> Feature:
    geometry = {"type": geometry_type, "coordinates": coordinates}
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def _get_flight_path(target: Path, flight_number: int) -> Path:
    return target.with_stem(f"{target.stem}-{flight_number}")


def _get_manifest_path(target: Path) -> Path:
    return target.with_name(f".uavcv.{target.name}.json")


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _read_manifest(target: Path) -> dict[Path, str]:
    """Return the digest of each numbered file that the previous plan for `target` wrote."""
    try:
        manifest = json.loads(_get_manifest_path(target).read_bytes())
        digests = manifest["sha256"] if manifest["version"] == _MANIFEST_VERSION else []
        return {_get_flight_path(target, n): digest for n, digest in enumerate(digests, 1)}
    except OSError, ValueError, KeyError, TypeError:
        return {}  # Without a valid manifest, no numbered file is replaced or removed.


@suspend_tracking()
def find_previous_files(target: Path, contents: dict[Path, bytes]) -> list[Path]:
    """Return the existing files of an earlier plan for `target`, which `contents` supersedes.

    Raises if a conflicting numbered file is not an unmodified output of that plan.
    """
    if get_format_suffix(target) == ".geojson":
        return [target] * target.is_file()
    digests = _read_manifest(target)
    first_unused = 1 + len(contents.keys() - {target})
    following = takewhile(Path.exists, map(partial(_get_flight_path, target), count(first_unused)))
    paths = sorted(filter(Path.is_file, {*digests, *contents, *following} - {target}))
    if unknown_paths := [
        path
        for path in paths
        if (content := path.read_bytes()) != contents.get(path)
        and _compute_digest(content) != digests.get(path)
    ]:
        raise UavcvError(
            f"{format_names(unknown_paths)}: named like a flight of {target}, but edited or written"
            " by something else; move or delete it, or change -o"
        )
    return [target] * target.is_file() + paths


def write_routes(
    routes: Sequence[Route], target: Path, dji_model: DjiModel | None, is_complete: bool = True
) -> list[Path]:
    """Write one GeoJSON file, or one file per flight: NAME-1, NAME-2 and so on if several.

    The files of an earlier plan for `target` are removed. If `is_complete` is False, they stay,
    and the new files get the suffix `.partial`.
    """
    if (suffix := get_format_suffix(target)) == ".geojson":
        contents = {target: b"".join(serialize_collection(iter_route_features(routes)))}
    else:
        serialize: Callable[[Route], bytes] = encode_plan if suffix == ".plan" else encode_waypoints
        if suffix == ".kmz":
            assert dji_model
            serialize = partial(encode_kmz, model=dji_model)
        contents = {
            _get_flight_path(target, flight_number) if len(routes) > 1 else target: serialize(route)
            for flight_number, route in enumerate(routes, 1)
        }
    previous_paths = find_previous_files(target, contents) if is_complete else []
    for path in previous_paths:
        check_not_input(path)
    if previous_paths and not contents and registry.is_stdin_empty:
        raise UavcvError(
            f"{target}: the earlier plan is not removed, because stdin was empty, as after a failed"
            " command; check that command, or delete the plan"
        )
    with ExitStack() as stack:  # No file is renamed until all are written.
        for path, content in contents.items():
            stack.enter_context(write_atomically(path, lambda: is_complete)).write_bytes(content)
        if is_complete and len(contents) > 1:
            digests = list(map(_compute_digest, contents.values()))
            manifest = json.dumps({"version": _MANIFEST_VERSION, "sha256": digests})
            stack.enter_context(write_atomically(_get_manifest_path(target))).write_text(manifest)
    with wrap_write_errors(target):
        for path in set(previous_paths) - contents.keys():
            path.unlink()
        if is_complete and len(contents) <= 1:
            _get_manifest_path(target).unlink(missing_ok=True)
    return list(contents)
