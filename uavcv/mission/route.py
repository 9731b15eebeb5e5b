"""Format-independent representation of a flight route."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from uavcv.ground.enu import EnuFrame

LonLat = tuple[float, float]
"""Longitude and latitude."""


@dataclass(frozen=True)
class Waypoint:
    location: LonLat
    takes_photo: bool = False
    """Whether the drone stops here to take a photo."""
    trigger_distance_m: float = 0
    """Distance between photos on the leg to the next waypoint; 0 for no photos."""
    properties: Mapping[str, Any] = field(default_factory=dict)
    """Properties of the target object."""
    is_deduplicated: bool = False
    """Whether `dedupe` has already merged the object's views."""


@dataclass(frozen=True)
class Route:
    """A flight with a nadir camera that ends with a return to home."""

    home: LonLat
    waypoints: Sequence[Waypoint]
    height_m: float
    """Height above the takeoff point."""
    speed_m_s: float
    start: LonLat | None = None
    """The position of a vehicle in flight. By default the route starts at home."""
    uses_digicam: bool = False
    """Take single photos with MAV_CMD_DO_DIGICAM_CONTROL, not MAV_CMD_IMAGE_START_CAPTURE."""

    @property
    def locations(self) -> list[LonLat]:
        """The start, each waypoint, and home."""
        return [self.start or self.home, *(point.location for point in self.waypoints), self.home]

    @property
    def leg_lengths_m(self) -> list[float]:
        """The distances between consecutive `locations`."""
        locations = np.array(self.locations)
        return np.hypot(*np.diff(EnuFrame(*self.home).to_meters(locations), axis=0).T).tolist()

    @property
    def photo_count(self) -> int:
        legs = zip(self.waypoints, self.leg_lengths_m[1:], strict=True)
        return sum(
            1 + int(length_m / waypoint.trigger_distance_m)
            if waypoint.trigger_distance_m
            else waypoint.takes_photo
            for waypoint, length_m in legs
        )
