"""Tests of `locate` on photos with known geometry."""

import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import shapely
from rasterio.transform import from_origin

from tests.support.flights import (
    CRS,
    SIZE,
    CameraPose,
    compute_centroids,
    make_ground_texture,
    make_orchard,
    make_xmp,
    save_tagged_photo,
    save_video,
    to_site_meters,
)
from tests.support.scenes import (
    make_metadata_record,
    make_polygon_record,
    make_record,
    make_scene,
    save_raster,
    to_json_lines,
)
from uavcv.imagery.files import open_image
from uavcv.imagery.vendor_tags import read_camera

POINTS = np.array([[3.0, 4, 0], [-9, 6, 0], [8, -7, 0]])


def make_point_stream(name, pixels):
    return to_json_lines(
        *(make_record(name, [*(pixel - 1), *(pixel + 1)]) for pixel in pixels),
        make_metadata_record(name),
    )


def test_location_error_is_below_1_cm_for_random_poses_and_lenses(uavcv):
    rng, stream, expected = np.random.default_rng(0), "", []
    for index in range(30):
        lens = (-0.27, 0.11, 0.001, 0.0001, -0.03) if index % 2 else (0,) * 5
        angles = rng.uniform([-180, -110, -180], [180, -60, 180])
        pose = CameraPose(*rng.uniform([-9, -9, 30], [9, 9, 120]), *angles, lens)
        points = np.pad(rng.uniform(-60, 60, (200, 2)), ((0, 0), (0, 1)))
        is_visible = (
            np.abs(replace(pose, distortion=(0,) * 5).project_points(points) / SIZE - 0.5) < 0.5
        ).all(axis=1)
        stream += make_point_stream(
            pose.save_photo(f"{index}.jpg"), pose.project_points(points[is_visible])
        )
        expected += points[is_visible, :2].tolist()
    result = uavcv("locate", stream)
    assert np.abs(compute_centroids(result.features) - expected).max() < 0.01
    assert all(3 < item["error_m"] < 12 for item in result.objects)
    assert uavcv("locate", result.stdout).stdout == result.stdout


@pytest.mark.parametrize(
    ("recorded_pose", "tags", "options"),
    [
        (CameraPose(yaw=180, roll=180), {}, ""),
        (CameraPose(), {"FlightYawDegree": 30}, ""),
        (CameraPose(yaw=30), {"FlightYawDegree": 0}, "--yaw flight"),
        (CameraPose(yaw=180, roll=180), {"FlightYawDegree": 0}, "--yaw flight"),
        (CameraPose(yaw=30), {}, "--yaw-offset -30"),
        (
            CameraPose(yaw=30, pitch=0, height=5),
            {"CalibratedFocalLength": 9},
            "--yaw 0 --pitch -90 --height 30 --focal 30.289",
        ),
        (CameraPose(distortion=(-0.3, 0, 0, 0, 0)), {"DewarpFlag": 1}, ""),
        (CameraPose(), {"AbsoluteAltitude": -30.04}, ""),
    ],
)
def test_equivalent_poses_give_same_locations(uavcv, recorded_pose, tags, options):
    result = uavcv(
        f"locate {options}",
        make_point_stream(
            recorded_pose.save_photo("a.jpg", **tags), CameraPose().project_points(POINTS)
        ),
    )
    assert compute_centroids(result.features) == pytest.approx(POINTS[:, :2], abs=0.01)
    source = "flight" if "flight" in options else "given" if "--yaw 0" in options else "gimbal"
    assert result.metadata_records[0]["pose"]["yaw_source"] == source
    assert to_site_meters(
        {"geometry": result.metadata_records[0]["footprint"]}
    ).area == pytest.approx(881.6, 1e-3)


@pytest.mark.parametrize("yaw", [30, 50])
def test_overlapping_photos_correct_constant_yaw_bias(uavcv, yaw):
    texture, objects, features, visible = make_ground_texture(), make_orchard(9), [], set()
    for index, (east, north) in enumerate(np.ndindex(2, 3)):
        pose = CameraPose(east * 13, north * 9, yaw=yaw)
        boxes, object_indices = pose.project_boxes(objects, 2)
        name = replace(pose, yaw=0).save_photo(
            f"{index}.jpg", pose.render_image(texture, boxes), FlightYawDegree=yaw
        )
        features += [
            *(make_record(name, box) for box in boxes.tolist()),
            make_metadata_record(name),
        ]
        visible |= set(object_indices.tolist())
    actual = compute_centroids(
        uavcv("dedupe", uavcv("locate", to_json_lines(*features)).stdout).features
    )
    distances = np.linalg.norm(actual[:, None] - objects[:, :2], axis=2).min(axis=1)
    assert len(actual) == len(visible) and np.median(distances) < 1


@pytest.mark.parametrize("orientation", [3, 6, 8])
def test_rotated_photo_and_downscaled_copy_give_same_location(uavcv, run_detect, orientation):
    ((x, y),) = CameraPose(yaw=20).project_points(POINTS[:1]).round().astype(int)
    pixels, xmp = (
        make_scene(*SIZE, [[x - 20, y - 20, x + 20, y + 20]]),
        make_xmp(CameraPose(yaw=20).make_tags()),
    )
    save_tagged_photo("a.jpg", xmp, pixels, orientation=orientation)
    uavcv("colorspace a.jpg --to srgb --short-edge 240 -o b.png")
    actual = uavcv("locate", run_detect("a.jpg b.png --gsd native").stdout).features
    assert compute_centroids(actual) == pytest.approx(POINTS[[0, 0], :2], abs=0.1)


def test_polygon_keeps_hole_and_ground_area(uavcv):
    ring, pose = (
        shapely.box(-5, 10, 5, 30).difference(shapely.box(-1, 15, 1, 20)),
        CameraPose(pitch=-55),
    )
    visible = shapely.transform(ring, lambda xy: pose.project_points(np.pad(xy, ((0, 0), (0, 1)))))
    (actual,) = uavcv(
        "locate", to_json_lines(make_polygon_record(pose.save_photo("a.jpg"), visible))
    ).features
    assert to_site_meters(actual).symmetric_difference(ring).area < 0.2
    assert actual["properties"]["area_m2"] == pytest.approx(190, 1e-3)


def test_unlocated_objects_are_kept_with_reason(uavcv):
    level = CameraPose(pitch=0).save_photo("level.jpg")
    result = uavcv(
        "locate", make_point_stream(level, np.array([[320.0, 100], [320, 245], [320, 400]]))
    )
    assert result.has_message("level.jpg: 2 objects", "horizon")
    assert [("unplaced" in f["properties"], not f["geometry"]) for f in result.features[:3]] == [
        (True, True)
    ] * 2 + [(False, False)]
    for tags, expected_hint in [
        ({"RelativeAltitude": None}, "--height"),
        ({"RelativeAltitude": -3}, "--height"),
        ({"GimbalYawDegree": None}, "--yaw"),
        ({"CalibratedFocalLength": None}, "--focal"),
        ({"GpsLatitude": 0, "GpsLongtitude": 0}, "GPS"),
    ]:
        stream = make_point_stream(
            CameraPose().save_photo("a.jpg", **tags), [np.ones(2)]
        ) + make_point_stream(CameraPose().save_photo("b.jpg"), [np.ones(2)])
        result = uavcv("locate", stream, status=1)
        assert (
            result.has_message("a.jpg", expected_hint)
            and expected_hint in result.objects[0]["unplaced"]
        )
        assert [bool(item["geometry"]) for item in result.features] == [False, False, True, False]


def test_raster_objects_are_unchanged(uavcv, run_detect):
    actual = run_detect(save_raster("a.tif", make_scene(64, 64, [[9, 9, 30, 30]])))
    Path("a.tif").unlink()
    assert uavcv("locate", actual.stdout).stdout == actual.stdout


def compute_elevation(east, north):
    return 100 + 0.3 * east + 6 * np.sin(north / 9)


@pytest.mark.parametrize(
    ("tags", "options"),
    [
        ({"RelativeAltitude": None}, ""),
        ({"RelativeAltitude": 44}, ""),
        ({"AbsoluteAltitude": -30, "RelativeAltitude": 44}, "--takeoff 96"),
        ({"AbsoluteAltitude": -30, "RelativeAltitude": 40}, "--takeoff=-33.9,151.2"),
        ({"AbsoluteAltitude": None}, "--height 40"),
    ],
)
def test_rays_intersect_dem(uavcv, tags, options):
    north, east = np.mgrid[59.75:-60:-0.5, -59.75:60:0.5]
    elevations = compute_elevation(east, north).astype("float32")
    elevations[(np.abs(east + 9) < 4) & (np.abs(north - 16) < 5)] = np.nan
    save_raster(
        "dem.tif",
        elevations[..., None],
        crs=CRS,
        transform=from_origin(-60, 60, 0.5, 0.5),
        nodata=np.nan,
    )
    pose, points = (
        CameraPose(0, 0, 140, 10, -70),
        np.array([[3.0, 4], [12, 25], [-14, 3], [-9, 16]]),
    )
    pixels = pose.project_points(np.column_stack([points, compute_elevation(*points.T)]))
    result = uavcv(
        f"locate --dem dem.tif {options}",
        make_point_stream(pose.save_photo("a.jpg", **tags), pixels),
    )
    assert compute_centroids(result.features) == pytest.approx(points[:3], abs=0.03)
    assert "dem.tif" in result.objects[3]["unplaced"]
    if options:
        assert uavcv(
            "locate --dem dem.tif", make_point_stream("a.jpg", pixels), status=1
        ).has_message("--takeoff")


def parse_rotation(xmp):
    return read_camera({}, xmp, SIZE).rotation


def test_vendor_angle_conventions_give_same_rotation():
    """The two sets of angles are those of the example in Parrot's photo metadata documentation."""
    ned = {"Roll": -0.052789, "Pitch": -51.988888, "Yaw": 146.848038}
    inner = "".join(f"<drone-skydio:{k}>{v}</drone-skydio:{k}>" for k, v in ned.items())
    flu = '<drone-skydio:CameraOrientationFLU drone-skydio:Pitch="5" drone-skydio:Yaw="9"/>'
    expected = parse_rotation(make_xmp({f"Gimbal{k}Degree": v for k, v in ned.items()}))
    for xmp in [
        make_xmp({"Roll": -0.041258, "Pitch": 38.011101, "Yaw": 146.781036}, "Camera"),
        make_xmp({f"Camera{k}Degree": v for k, v in ned.items()}, "drone-parrot"),
        make_xmp({f"Gimbal{k}Degree": v for k, v in ned.items()}, "drone"),
        f"{flu}<drone-skydio:CameraOrientationNED>{inner}</drone-skydio:CameraOrientationNED>",
        flu
        + make_xmp(ned, "drone-skydio").replace(
            "rdf:Description", "drone-skydio:CameraOrientationNED"
        ),
    ]:
        assert parse_rotation(xmp) == pytest.approx(expected, abs=2e-4)
    # The camera of a fixed-wing aircraft that banks right points left.
    banked = parse_rotation(make_xmp({"Roll": 30, "Pitch": 0, "Yaw": 0}, "Camera"))
    assert banked[:, 0] == pytest.approx([0, -0.5, 0.75**0.5])


@pytest.mark.parametrize("is_fisheye", [False, True])
def test_pix4d_lens_tags_are_applied(uavcv, is_fisheye):
    pose = CameraPose(distortion=(-0.1, 0.05, 0.002, -0.001, 0.01))
    tags = {
        "Yaw": 0,
        "Pitch": 0,
        "Roll": 0,
        "AboveGroundAltitude": "3000/100",
        "PrincipalPoint": "3.3,2.35",
    }
    if is_fisheye:
        tags |= {"FisheyeAffineMatrix": "800,0,0,800", "FisheyePolynomial": "0,1,0.1,-0.2"}
        distances = np.hypot(*POINTS.T[:2])[:, None]
        angles = np.arctan(distances / 30) * 2 / np.pi
        pixels = 800 * (angles + 0.1 * angles**2 - 0.2 * angles**3) * POINTS[:, :2] * [
            1,
            -1,
        ] / distances + [320, 240]
    else:
        tags |= {
            "PerspectiveFocalLength": "56/10",
            "PerspectiveDistortion": "-0.1, 0.05, 0.01, 0.002, -0.001",
        }
        pixels = pose.project_points(POINTS)
    gps_xmp = make_xmp({k: v for k, v in pose.make_tags().items() if k.startswith("Gps")})
    save_tagged_photo("a.jpg", gps_xmp + make_xmp(tags, "Camera"), exif={0xA20E: 100, 0xA210: 4})
    actual = uavcv("locate", make_point_stream("a.jpg", pixels + np.array([10, -5]))).features
    assert compute_centroids(actual) == pytest.approx(POINTS[:, :2], abs=0.01)


def test_real_camera_photos_are_located(uavcv, shared_directory):
    singles = shared_directory / "data/camera-singles"
    for name, focal_px in {
        "tiny_drone_image.jpg": None,
        "tiny_drone_image_multispec.tif": 53.8,
    }.items():
        assert open_image(singles / "tiny" / name).camera.focal_px == pytest.approx(
            focal_px, abs=0.1
        )
    fixed_wing = to_json_lines(
        make_record(str(singles / "tiny/tiny_drone_image.jpg"), [9, 9, 20, 20])
    )
    assert uavcv("locate", fixed_wing, status=1).has_message("--height", "--focal")
    assert uavcv("locate --height 80 --focal 24", fixed_wing).objects[0]["error_m"] > 5
    oblique = make_point_stream(
        str(singles / "dji-p4rtk/100_0005_0142.tif"), [np.array([684.0, 600])]
    )
    flat, with_dem = (
        shapely.geometry.shape(uavcv(f"locate {options}", oblique).features[0]["geometry"])
        for options in ("", f"--dem {shared_directory}/data/orthomosaics/tuniu_dsm.tif")
    )
    assert 0 < flat.centroid.distance(with_dem.centroid) * 111_000 < 15


def test_parallel_file_output_equals_live_pipe_output(uavcv, environment):
    names = [CameraPose(20 * index).save_photo(f"{index}.jpg") for index in range(4)]
    pixels = np.random.default_rng(0).uniform(1, 400, (7000, 2)).round(2)
    stream = "".join(make_point_stream(name, pixels) for name in [*names, "missing.jpg"])
    from_file = uavcv("locate", stream, status=1)
    from_pipe = subprocess.run(
        ["uavcv", "locate"], input=stream, env=environment, capture_output=True, text=True
    )
    assert (from_pipe.stdout, from_pipe.stderr) == (from_file.stdout, from_file.stderr)
    assert from_file.stderr.count("missing.jpg") == 1
    assert sum("error_m" in item for item in from_file.objects) == 4 * len(pixels)


def test_recurring_frame_message_is_printed_once_per_video(uavcv):
    records = []
    for name in ("a.mp4", "b.mp4"):
        save_video(name, [make_scene(64, 48, [])] * 12)
        for image in (f"{name}#{index}" for index in range(12)):
            records += [make_record(image, [1, 1, 9, 9]), make_metadata_record(image)]
    stream = to_json_lines(*records)
    result = uavcv("locate", stream, 1)
    assert result.stderr.count("no GPS position") == 2 and "b.mp4#0" in result.stderr
    assert result.stderr.count("more images failed") == 1
    assert uavcv("locate --debug", stream, 1).stderr.count("no GPS position") == 24
    Path("rules.toml").write_text('[[rule]]\nname = "all"\nnotify = ["${MAIL}"]\n')
    assert uavcv("alert --rules rules.toml --dry-run", stream).stderr.count("no location") == 2
