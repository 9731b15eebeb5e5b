"""Coordinates, true areas and camera poses."""

import json
from pathlib import Path

import numpy as np
import pyproj
import pytest
import shapely
from PIL import Image
from rasterio import Affine
from rasterio.transform import from_origin

from tests.support.flights import CameraPose, make_xmp, save_tagged_photo
from tests.support.scenes import make_feature_collection, make_scene, save_photo, save_raster
from uavcv.imagery.georef import Georef, compute_geodesic_areas_m2

GEOD = pyproj.Geod(ellps="WGS84")
BOX = [20, 20, 70, 70]


def project_lonlat(crs, lon, lat):
    return pyproj.Transformer.from_crs(4326, crs, always_xy=True).transform(lon, lat)


@pytest.mark.parametrize(
    ("crs", "lon"), [(32635, 25), (4326, 25), (3857, 25), (26734, -150), (3413, 180)]
)
def test_square_area_at_60_north_is_accurate_in_any_crs(run_detect, crs, lon):
    origin, east, south = (
        np.array(project_lonlat(crs, *GEOD.fwd(lon, 60, azimuth, meters)[:2]))
        for azimuth, meters in ((0, 0), (90, 0.2), (180, 0.2))
    )
    (a, d), (b, e) = east - origin, south - origin
    transform = Affine(a, b, origin[0], d, e, origin[1])
    save_raster("a.tif", make_scene(96, 96, [BOX]), crs=f"EPSG:{crs}", transform=transform)
    assert run_detect("a.tif").objects[0]["area_m2"] == pytest.approx(100, rel=0.001)


def test_crs_with_northing_first_gives_correct_lonlat(run_detect):
    transform = from_origin(25493659.37, 6692072.13, 0.1, 0.1)
    save_raster("a.tif", make_scene(96, 96, [BOX]), crs="EPSG:3879", transform=transform)
    corner = run_detect("a.tif").features[0]["geometry"]["coordinates"][0][0]
    assert corner == pytest.approx([24.887, 60.340], abs=0.002)


def test_rotated_raster_gives_rotated_polygon(run_detect):
    transform = Affine.translation(5e5, 3e6) @ Affine.rotation(45) @ Affine.scale(0.1, -0.1)
    save_raster("a.tif", make_scene(96, 96, [[30, 30, 50, 50]]), transform=transform)
    feature = run_detect("a.tif").features[0]
    square = shapely.Polygon(
        [project_lonlat(32617, *p) for p in feature["geometry"]["coordinates"][0]]
    )
    assert feature["properties"]["area_m2"] == pytest.approx(4, rel=0.002)
    assert square.envelope.area == pytest.approx(8, rel=0.01)


@pytest.mark.parametrize("seed", range(15))
def test_projected_boxes_match_geodesic_areas_and_are_counterclockwise(seed):
    rng = np.random.default_rng(seed)
    crs = ["EPSG:3857", "EPSG:3395", "EPSG:6933"][seed % 3]
    origin = project_lonlat(crs, rng.uniform(-179, 179), rng.uniform(-75, 75))
    scale = Affine.scale(*rng.uniform(0.02, 2, 2) * rng.choice([-1, 1], 2))
    transform = Affine.translation(*origin) @ Affine.rotation(rng.uniform(0, 360)) @ scale
    georef, corners = Georef(transform, crs, 999, 999), rng.uniform(0, 900, (20, 2))
    rings, areas = georef.project_boxes(
        np.hstack([corners, corners + rng.uniform(20, 99, (20, 2))])
    )
    geodesic = [GEOD.polygon_area_perimeter(*ring.T)[0] for ring in rings]
    assert areas == pytest.approx(geodesic, rel=1e-3)
    assert georef.to_pixels(georef.to_lonlat(corners)) == pytest.approx(corners, abs=0.1)


@pytest.mark.parametrize("crs", [None, 32617, 3857])
def test_ground_truth_in_any_crs_matches_predictions(run_detect, uavcv, crs):
    result = run_detect(save_raster("a.tif", make_scene(96, 96, [BOX])))
    ring = [
        project_lonlat(crs or 4326, *p) for p in result.features[0]["geometry"]["coordinates"][0]
    ]
    member = {"crs": {"type": "name", "properties": {"name": f"urn:ogc:def:crs:EPSG::{crs}"}}}
    Path("truth.geojson").write_text(make_feature_collection(ring, **(member if crs else {})))
    assert uavcv("eval --truth truth.geojson --json", result.stdout).json["map"] == 1


def test_ground_truth_outside_raster_or_without_crs_fails(run_detect, uavcv):
    result = run_detect(save_raster("a.tif", make_scene(96, 96, [BOX]))).stdout
    Path("far.geojson").write_text(make_feature_collection([[9, 9], [9, 10], [10, 10], [9, 9]]))
    Path("utm.geojson").write_text(
        make_feature_collection([[4e5, 3e6], [4e5, 4e6], [5e5, 4e6], [4e5, 3e6]])
    )
    assert uavcv("eval --truth far.geojson", result, status=1).has_message(
        "far.geojson", "a.tif", "CRS"
    )
    assert uavcv("eval --truth utm.geojson", result, status=1).has_message("utm.geojson", "CRS")


def test_info_reports_true_gsd_for_mercator_raster(uavcv):
    transform = from_origin(*project_lonlat(3857, 25, 60), 0.2, 0.2)
    save_raster("a.tif", make_scene(40, 30, []), crs="EPSG:3857", transform=transform, nodata=0)
    info = uavcv("info a.tif --json").json
    assert (info["width"], info["height"], info["bands"], info["nodata"]) == (40, 30, 3, 0)
    assert (info["crs"], info["gsd_m"]) == ("EPSG:3857", pytest.approx(0.1, rel=0.005))
    assert "40 x 30" in uavcv("info a.tif").stdout


@pytest.mark.parametrize("template", ['drone-dji:{0}="{1}" ', "<drone-dji:{0}>{1}</drone-dji:{0}>"])
@pytest.mark.parametrize("height", [300, 225])
def test_info_reports_photo_location_and_gsd(uavcv, template, height):
    tags = {"RelativeAltitude": "+20.0", "GimbalPitchDegree": "-90", "GpsLongtitude": "+151.2"}
    xmp = "".join(template.format(*tag) for tag in (tags | {"GpsLatitude": "-33.9"}).items())
    exif = Image.Exif()
    exif.get_ifd(0x8769)[0xA405] = 24
    save_photo("a.jpg", make_scene(400, height, []), exif=exif, xmp=xmp.encode())
    info = uavcv("info a.jpg --json").json
    assert (info["latitude"], info["longitude"]) == (-33.9, 151.2)
    assert info["gsd_m"] == pytest.approx(20 / (24 * 500 / 43.27), rel=1e-3)


def test_relative_height_and_calibrated_focal_length_take_priority(uavcv):
    tags = CameraPose(height=19.7).make_tags(AbsoluteAltitude=-30.04, CalibratedFocalLength=3000)
    save_tagged_photo("a.jpg", make_xmp(tags), make_scene(4000, 2250, []), exif={0xA405: 24})
    info = uavcv("info a.jpg --json").json
    assert info["camera"]["focal_px"] == 3000
    assert info["gsd_m"] == pytest.approx(0.00657, abs=1e-5)


def test_exif_gps_supports_negative_coordinates_and_altitude(uavcv):
    exif = Image.Exif()
    exif[0x8825] = {1: "S", 2: (33, 54, 0), 3: "W", 4: (70, 30, 36), 5: b"\1", 6: 30.04}
    info = uavcv(f"info {save_photo('a.jpg', make_scene(40, 30, []), exif=exif)} --json").json
    location = info["latitude"], info["longitude"], info["camera"]["altitude_m"]
    assert location == pytest.approx((-33.9, -70.51, -30.04))


def test_info_reads_real_camera_metadata(uavcv, shared_directory):
    data = shared_directory / "data"
    result = uavcv(f"info --json {data}/flight-brighton-dji {data}/camera-singles")
    info = {Path(record["image"]).name: record for record in result.features}
    assert info["DJI_0019.JPG"]["camera"]["height_m"] == 40.1
    assert info["DJI_0019.JPG"]["longitude"] == pytest.approx(-91.9944, abs=1e-4)
    assert info["100_0005_0018.tif"]["camera"]["pitch"] == -60
    assert info["DJI_XT2.jpg"]["gsd_m"] is None  # It looks at the horizon.


def test_edited_geometry_overrides_stored_box(run_detect, uavcv):
    result = run_detect(save_raster("a.tif", make_scene(200, 200, [BOX])))
    moved_result = run_detect(save_raster("b.tif", make_scene(200, 200, [[120, 120, 170, 170]])))
    edited = result.features[0] | {"geometry": moved_result.features[0]["geometry"]}
    Path("t.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": [edited]}))
    assert uavcv("eval --truth t.geojson --json", result.stdout).json["f1"] == 0
    assert (
        uavcv("eval --truth t.geojson --images b.tif --json", moved_result.stdout).json["f1"] == 1
    )
    (aligned,) = uavcv("filter t.geojson --images b.tif").objects
    assert (aligned["image"], aligned["box"]) == (
        "b.tif",
        pytest.approx([120, 120, 170, 170], abs=0.02),
    )


def test_info_supports_world_files_and_local_crs(uavcv):
    save_photo("a.png", make_scene(40, 30, []))
    Path("a.pgw").write_text("0.1\n0\n0\n-0.1\n500000\n3000000\n")
    Path("a.prj").write_text(pyproj.CRS(32617).to_wkt("WKT1_ESRI"))
    save_raster("b.tif", make_scene(40, 30, []), crs='LOCAL_CS["site",UNIT["metre",1]]')
    georeferenced, local = uavcv("info a.png b.tif --json").features
    assert (georeferenced["crs"], round(georeferenced["longitude"])) == ("EPSG:32617", -81)
    assert (local["footprint"], local["gsd_m"]) == (None, 0.1)


@pytest.mark.parametrize("seed", range(20))
def test_geodesic_areas_match_pyproj(seed):
    rng = np.random.default_rng(seed)
    center = shapely.Point(rng.choice([180, rng.uniform(-180, 180)]), rng.uniform(-85, 85))
    radius = 10 ** rng.uniform(-5, -2)
    ring = shapely.orient_polygons(center.buffer(radius) - center.buffer(radius / 2))
    wrapped = shapely.transform(ring, lambda points: (points + 180) % 360 - 180)
    areas = compute_geodesic_areas_m2(np.array([None, wrapped, center]))
    assert np.isnan(areas[0]) and areas[2] == 0
    assert areas[1] == pytest.approx(GEOD.geometry_area_perimeter(ring)[0], rel=1e-3)


@pytest.mark.parametrize("gsd", [0.02, 0.5, 30])
@pytest.mark.parametrize(
    ("crs", "lon", "lat"),
    [(32635, 25, 60), (3857, 25, 80), (32601, 180, -20), (3413, 0, 90), (27700, -1, 52)],
)
def test_large_raster_coordinates_match_proj(crs, lon, lat, gsd):
    east, north = project_lonlat(crs, lon, lat)
    transform = Affine.translation(east, north) @ Affine.rotation(20) @ Affine.scale(gsd, -gsd)
    transform @= Affine.translation(-5000, -3000)
    georef = Georef(transform, f"EPSG:{crs}", 10_000, 8000)
    to_lonlat = pyproj.Transformer.from_crs(crs, 4326, always_xy=True).transform
    for high in ([10_000, 8000], [90_000, 90_000]):
        pixels = np.random.default_rng(0).uniform(0, high, (500, 2))
        expected = np.column_stack(to_lonlat(*(transform @ pixels.T)))
        assert np.abs(georef.to_lonlat(pixels) - expected).max() < 1e-10
