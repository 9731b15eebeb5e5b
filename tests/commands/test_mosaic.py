"""`uavcv mosaic` on a synthetic flight over marks of known position."""

from pathlib import Path

import numpy as np
import pytest
import rasterio
from pyproj import Transformer
from scipy import ndimage
from scipy.spatial import KDTree

from tests.support.flights import CRS, SIZE, CameraPose, make_orchard, simulate_flight
from tests.support.scenes import make_scene, save_photo


def find_marks(path):
    """Return the center of each red mark in site meters."""
    with rasterio.open(path) as file:
        labels, count = ndimage.label((file.read(1) > 170) & (file.read(4) > 0))
        rows, columns = np.transpose(
            ndimage.center_of_mass(labels > 0, labels, range(1, count + 1))
        )
        to_site = Transformer.from_crs(file.crs, CRS, always_xy=True).transform
        return np.column_stack(to_site(*file.xy(rows, columns)))


@pytest.mark.parametrize(("gps_m", "flags"), [(0, "--no-register --gsd 0.02"), (1, "--gsd 0.1")])
def test_marks_appear_only_at_their_positions(uavcv, gps_m, flags):
    marks = make_orchard(spacing=6, radius=12)
    simulate_flight("flight", marks, 2, 3, size=1, gps_m=gps_m, yaw_deg=2 * gps_m)
    assert uavcv(f"mosaic flight {flags} -o map.tif").stdout == "map.tif\n"
    centers = find_marks("map.tif")
    distances, nearest = KDTree(marks[:, :2]).query(centers)
    assert distances.max() < 1.2
    assert set(nearest) == set(range(len(marks)))
    with rasterio.open("map.tif") as file:
        assert file.res == (float(flags.split()[-1]),) * 2
        assert file.crs.to_epsg() == 32756
        assert set(np.unique(file.read(4))) == {0, 255}


def test_default_resolution_is_that_of_the_photos(uavcv):
    CameraPose(height=28).save_photo("a.jpg", make_scene(*SIZE, []))
    uavcv("mosaic a.jpg -o map.tif")
    with rasterio.open("map.tif") as file:
        assert file.res == (0.05, 0.05)
    assert uavcv("mosaic a.jpg --gsd 0.0001 -o map.tif", status=2).has_message("--gsd")


def test_photo_without_pose_is_named_and_the_others_are_kept(uavcv):
    CameraPose().save_photo("flight/a.jpg")
    save_photo("flight/b.jpg", make_scene(*SIZE, []))
    assert "b.jpg: has no GPS position" in uavcv("mosaic flight -o map.tif", status=1).stderr
    assert Path("map.tif.partial").exists() and not Path("map.tif").exists()
