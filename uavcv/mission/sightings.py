"""The table of sightings that determines whether a rule match is a new object."""

import hashlib
import math
import sqlite3

import numpy as np
import orjson

from uavcv.ground.enu import EnuFrame
from uavcv.labels.sequences import parse_frame_name
from uavcv.mission.rules import DEGREE_M, RuleMatch, parse_duration

SCHEMA = """
CREATE TABLE IF NOT EXISTS views (
    rule TEXT, image TEXT, box TEXT, object INTEGER, label TEXT, longitude REAL, latitude REAL,
    time REAL, PRIMARY KEY (rule, image, box, label));
CREATE INDEX IF NOT EXISTS places ON views (rule, latitude);
CREATE TABLE IF NOT EXISTS receipts (view INTEGER PRIMARY KEY, time REAL);
CREATE TABLE IF NOT EXISTS tracks (
    rule TEXT, sequence TEXT, track TEXT, object INTEGER, PRIMARY KEY (rule, sequence, track))
"""
_MIN_SEPARATION_M = 0.5
# A larger error_m would merge different objects, so such sightings alert separately.
_MAX_ERROR_RADIUS_M = 15
_MAX_UTC_OFFSET_DIFFERENCE_S = 26 * 3600


def record_sighting(
    database: sqlite3.Connection, rule_match: RuleMatch, received_at: float
) -> bool:
    """Record `rule_match`, and return True if it is an object that has not alerted before.

    `received_at` must be the same for all matches of one image.
    """
    longitude, latitude = rule_match.location or (None, None)
    image, track_id = map(rule_match.properties.get, ("image", "track_id"))
    row = {
        "rule": rule_match.rule.name,
        "image": image or "",
        "label": rule_match.properties["label"].casefold(),
        "key": _compute_sighting_key(rule_match),
        "version_1_key": repr(rule_match.properties.get("box") or rule_match.location),
        "longitude": longitude,
        "latitude": latitude,
        "capture_time": rule_match.time,
        "time": rule_match.time or received_at,
        "received_at": received_at,
        "window": parse_duration(rule_match.rule.forget_after),
        "track": None if track_id is None else str(track_id),
        "sequence": None if track_id is None else parse_frame_name(image).sequence,
    }
    # A version 1 key has only the box, so that row's time or location must agree too.
    if database.execute(
        "SELECT 1 FROM views WHERE rule = :rule AND image = :image AND label = :label"
        " AND box IN (:key, :version_1_key) AND (box = :key OR abs(time - :capture_time) < 1"
        " OR longitude IS :longitude AND latitude IS :latitude"
        " AND coalesce(abs(time - :capture_time), 0) <= :max_shift)",
        row | {"max_shift": _MAX_UTC_OFFSET_DIFFERENCE_S},
    ).fetchone():
        return False
    object_id = _find_tracked_object(database, row) or _find_nearest_object(
        database, rule_match, row
    )
    (row_id,) = database.execute("SELECT coalesce(max(rowid), 0) + 1 FROM views").fetchone()
    database.execute(
        "INSERT INTO views VALUES"
        " (:rule, :image, :key, :object, :label, :longitude, :latitude, :time)",
        row | {"object": object_id or row_id},
    )
    database.execute("REPLACE INTO receipts VALUES (?, ?)", (row_id, received_at))
    if track_id is not None:
        query = "REPLACE INTO tracks VALUES (:rule, :sequence, :track, :object)"
        database.execute(query, row | {"object": object_id or row_id})
    return object_id is None


def _find_tracked_object(database: sqlite3.Connection, row: dict[str, object]) -> int | None:
    """Return the object of the sighting's track, unless that is another flight's of the same name.

    It is if the object already has another sighting in this frame, or was captured long before.
    """
    (object_id,) = database.execute(
        "SELECT max(tracks.object) FROM tracks JOIN views ON views.rowid = tracks.object"
        " WHERE tracks.rule = :rule AND sequence = :sequence AND track = :track"
        " AND abs(time - :time) <= :window AND tracks.object NOT IN"
        " (SELECT object FROM views WHERE rule = :rule AND image = :image)",
        row,
    ).fetchone()
    return object_id


def _compute_sighting_key(rule_match: RuleMatch) -> str:
    """Identify a sighting among all images of one name, since cameras reuse file names."""
    box = rule_match.properties.get("box")
    identity: object = rule_match.properties
    if rule_match.time and (box or rule_match.location):
        identity = [box or rule_match.location, rule_match.capture_time]
    elif rule_match.location:
        identity = [box, rule_match.location]
    return hashlib.sha256(orjson.dumps(identity, option=orjson.OPT_SORT_KEYS)).hexdigest()[:32]


def _find_nearest_object(
    database: sqlite3.Connection, rule_match: RuleMatch, row: dict[str, object]
) -> int | None:
    """Return the id of the nearest object within `apart_m` that the same image does not show.

    An object of another track in the same sequence is a different object, wherever it is.
    """
    if not rule_match.location:
        return None
    rule, properties = rule_match.rule, rule_match.properties
    max_distance_m = rule.merge_distance_m
    if max_distance_m is None:
        error_m, area_m2 = (properties.get(key) or 0 for key in ("error_m", "area_m2"))
        error_radius_m = min(2 * error_m, _MAX_ERROR_RADIUS_M)
        max_distance_m = max(error_radius_m, math.sqrt(area_m2) / 2, _MIN_SEPARATION_M)
    # A time without a UTC offset may come from an unset clock, so the receipts must be close too.
    candidates = database.execute(
        "SELECT object, longitude, latitude FROM views LEFT JOIN receipts ON view = views.rowid"
        " WHERE rule = :rule AND latitude BETWEEN :latitude - :radius AND :latitude + :radius"
        " AND label = :label AND abs(views.time - :time) <= :window"
        " AND (:has_offset OR coalesce(:received_at - receipts.time, 0) <= :window)"
        " AND object NOT IN (SELECT object FROM views WHERE rule = :rule AND image = :image"
        " AND (abs(time - :time) < 1 OR :capture_time IS NULL AND image != ''))"
        " AND object NOT IN"
        " (SELECT object FROM tracks WHERE rule = :rule AND sequence = :sequence)",
        row
        | {
            "radius": max_distance_m / DEGREE_M,
            "has_offset": bool(rule_match.capture_time and rule_match.capture_time.tzinfo),
        },
    ).fetchall()
    if not candidates:
        return None
    distances = np.hypot(*EnuFrame(*rule_match.location).to_meters(np.array(candidates)[:, 1:]).T)
    return candidates[distances.argmin()][0] if distances.min() <= max_distance_m else None
