"""The area that a vehicle may fly over, in longitude and latitude."""

from typing import Any

import numpy as np
import shapely

from uavcv.ground.enu import EnuFrame
from uavcv.mission.detours import DetourPlanner
from uavcv.mission.route import LonLat


class Geofence:
    def __init__(self, area: Any) -> None:
        self.area = area
        self._frame = EnuFrame.from_points(shapely.get_coordinates(area))
        self._detour_planner = DetourPlanner(self._frame.project_shapes(area).simplify(0.02))

    def contains(self, location: LonLat) -> bool:
        return bool(shapely.intersects_xy(self.area, *location))

    def find_path(self, start: LonLat, end: LonLat) -> list[LonLat]:
        """Return the turns around the area's inlets and holes between `start` and `end`."""
        turns = self._detour_planner.find_path(*self._frame.to_meters(np.array([start, end])))
        locations = self._frame.to_lonlat(np.reshape(turns, (-1, 2))).round(8).tolist()
        return [(longitude, latitude) for longitude, latitude in locations]
