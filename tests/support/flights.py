"""Synthetic flights with known geometry, rendered with SciPy, OpenCV and PROJ alone."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import av
import cv2
import numpy as np
import pyproj
import shapely
from PIL import Image
from scipy.spatial.transform import Rotation

from tests.support.scenes import RED, make_metadata_record, make_record, make_terrain, to_json_lines

CRS = "+proj=aeqd +lat_0=-33.9 +lon_0=151.2 +datum=WGS84"
SITE_TO_LONLAT = pyproj.Transformer.from_crs(CRS, 4326, always_xy=True)
SIZE, FOCAL_PX, TEXEL_M, TEXTURE_RADIUS_M = (640, 480), 560, 0.1, 90


def to_lonlat(points):
    return np.column_stack(SITE_TO_LONLAT.transform(*np.reshape(points, (-1, 2)).T))


def to_site_meters(feature):
    """Return a feature's geometry in meters east and north of the test site."""
    shape = shapely.geometry.shape(feature["geometry"])
    return shapely.transform(
        shape, lambda xy: np.column_stack(SITE_TO_LONLAT.transform(*xy.T, direction="INVERSE"))
    )


def compute_centroids(features):
    return np.array(
        [to_site_meters(feature).centroid.coords[0] for feature in features if feature["geometry"]]
    )


def to_geojson_geometry(shape):
    return shapely.geometry.mapping(shapely.transform(shape, to_lonlat))


def save_shapes(path, *shapes, attributes=None):
    features = [
        {
            "type": "Feature",
            "geometry": to_geojson_geometry(shape),
            "properties": attributes[n] if attributes else {},
        }
        for n, shape in enumerate(shapes)
    ]
    Path(path).write_text(json.dumps({"type": "FeatureCollection", "features": features}))


def make_located_record(x, y, size=1, label="tree", score=0.9, image="ortho.tif"):
    square = shapely.box(x - size / 2, y - size / 2, x + size / 2, y + size / 2)
    return make_record(image, [0, 0, 9, 9], label, score, to_geojson_geometry(square))


def make_xmp(tags, prefix="drone-dji"):
    text = "".join(f' {prefix}:{name}="{value}"' for name, value in tags.items())
    return f'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:Description{text}/></x:xmpmeta>'


def save_tagged_photo(path, xmp, pixels=None, exif=None, orientation=1):
    tags = Image.Exif()
    tags[0x0112] = orientation
    tags.get_ifd(0x8769).update(exif or {})
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image = Image.new("RGB", SIZE) if pixels is None else Image.fromarray(pixels)
    image.save(path, quality=95, subsampling=0, xmp=xmp.encode(), exif=tags)
    return str(path)


@dataclass(frozen=True)
class CameraPose:
    east: float = 0
    north: float = 0
    height: float = 30
    yaw: float = 0
    pitch: float = -90
    roll: float = 0
    distortion: tuple = (0, 0, 0, 0, 0)

    def project_points(self, points):
        """Return (N, 2) pixel coordinates for (N, 3) points in meters east, north and up."""
        east, north, up = (np.reshape(points, (-1, 3)) - [self.east, self.north, self.height]).T
        rotation = Rotation.from_euler("ZYX", [self.yaw, self.pitch, self.roll], degrees=True)
        camera_points = rotation.inv().apply(np.column_stack([north, east, -up]))[:, [1, 2, 0]]
        camera_matrix = np.array(
            [[FOCAL_PX, 0, SIZE[0] / 2], [0, FOCAL_PX, SIZE[1] / 2], [0, 0, 1]]
        )
        return cv2.projectPoints(
            camera_points, np.zeros(3), np.zeros(3), camera_matrix, np.array(self.distortion, float)
        )[0][:, 0]

    def make_tags(self, **extra_tags):
        ((longitude, latitude),) = to_lonlat([self.east, self.north])
        tags = {
            "GpsLatitude": f"{latitude:+.9f}",
            "GpsLongtitude": f"{longitude:+.9f}",
            "AbsoluteAltitude": f"{self.height:+.3f}",
            "RelativeAltitude": f"{self.height:+.3f}",
            **{
                f"Gimbal{k.title()}Degree": f"{getattr(self, k):+.4f}"
                for k in ("yaw", "pitch", "roll")
            },
            "CalibratedFocalLength": FOCAL_PX,
        }
        if any(self.distortion):
            tags["DewarpData"] = f"2020-01-01;{FOCAL_PX},{FOCAL_PX},0,0," + ",".join(
                map(str, self.distortion)
            )
        return {name: value for name, value in (tags | extra_tags).items() if value is not None}

    def save_photo(self, path, pixels=None, **extra_tags):
        return save_tagged_photo(path, make_xmp(self.make_tags(**extra_tags)), pixels)

    def project_boxes(self, objects, size):
        """Return the visible objects' boxes, clipped to the image, and their indices."""
        circle = size / 2 * np.array([[np.cos(a), np.sin(a), 0] for a in np.arange(12) * np.pi / 6])
        projected = self.project_points(objects[:, None] + circle).reshape(-1, len(circle), 2)
        boxes = np.hstack([projected.min(axis=1), projected.max(axis=1)])
        clipped = boxes.clip(0, SIZE * 2)
        is_visible = ((clipped[:, 2:] - clipped[:, :2]) > 0.3 * (boxes[:, 2:] - boxes[:, :2])).all(
            axis=1
        )
        return clipped[is_visible], np.flatnonzero(is_visible)

    def render_image(self, texture, boxes):
        corners = np.array([[-1, 1], [1, 1], [1, -1], [-1, -1]])
        ground_points = corners * 10 + [self.east, self.north]
        texels = (ground_points * [1, -1] + TEXTURE_RADIUS_M) / TEXEL_M
        matrix = cv2.findHomography(
            texels - 0.5, self.project_points(np.pad(ground_points, ((0, 0), (0, 1)))) - 0.5
        )[0]
        pixels = cv2.warpPerspective(texture, matrix, SIZE, borderMode=cv2.BORDER_REFLECT)
        for x0, y0, x1, y1 in boxes.round().astype(int):
            pixels[y0:y1, x0:x1] = RED
        return pixels


def make_ground_texture(seed=0):
    """Return a ground texture that contains no red, the color of objects."""
    return make_terrain(*[round(2 * TEXTURE_RADIUS_M / TEXEL_M)] * 2, seed)[
        ..., [0, 0, 1]
    ] // np.uint8([3, 1, 2])


def make_orchard(spacing=4, radius=60, height=0, seed=0):
    rows = np.mgrid[-radius:radius:spacing, -radius:radius:spacing].reshape(2, -1).T
    rng = np.random.default_rng(seed)
    return np.column_stack(
        [rows + rng.normal(0, 0.1, rows.shape), height * rng.uniform(0.7, 1, len(rows))]
    )


def simulate_flight(
    directory,
    objects,
    strip_count=3,
    photos_per_strip=5,
    size=2,
    gps_m=3,
    yaw_deg=10,
    miss_rate=0,
    seed=0,
    texture=None,
):
    """Render photos with GPS and yaw noise. Return their stream and the objects that it contains.

    `gps_m` and `yaw_deg` are standard deviations.
    """
    rng, features, visible_indices = np.random.default_rng(seed), [], set()
    texture = make_ground_texture(seed) if texture is None else texture
    for index, (strip, step) in enumerate(np.ndindex(strip_count, photos_per_strip)):
        north = (step - (photos_per_strip - 1) / 2) * 7 * (-1) ** strip
        tilts = rng.normal(0, 1, 2)
        pose = CameraPose(
            (strip - (strip_count - 1) / 2) * 13,
            north,
            30,
            180 * strip + rng.normal(0, 3),
            -90 + tilts[0],
        )
        boxes, object_indices = pose.project_boxes(objects, size)
        east, north = rng.normal([pose.east, pose.north], gps_m)
        recorded_pose = replace(
            pose, east=east, north=north, yaw=pose.yaw + rng.normal(0, yaw_deg), pitch=-90
        )
        name = recorded_pose.save_photo(
            f"{directory}/{index}.jpg", pose.render_image(texture, boxes)
        )
        is_detected = rng.random(len(boxes)) >= miss_rate
        features += [make_record(name, box) for box in boxes[is_detected].round(2).tolist()]
        features.append(make_metadata_record(name, width=SIZE[0], height=SIZE[1]))
        visible_indices |= set(object_indices[is_detected].tolist())
    return to_json_lines(*features), objects[sorted(visible_indices)]


def save_video(path, frames, rate=10, cue=None):
    """Write an MPEG-4 video and, with `cue(second)` for the subtitle text, its .SRT sidecar."""
    Path(path).parent.mkdir(exist_ok=True)
    with av.open(str(path), "w") as file:
        size = dict(zip(("height", "width"), frames[0].shape, strict=False))
        stream = file.add_stream("mpeg4", rate, {"g": "12", "bf": "2", "b": "8M"}, **size)
        for pixels in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        file.mux(stream.encode())
    if cue:
        seconds = range(len(frames) // rate + 1)
        cues = (
            f"{n + 1}\n00:00:{n:02},000 --> 00:00:{n + 1:02},000\n{cue(n)}\n\n" for n in seconds
        )
        Path(path).with_suffix(".SRT").write_text("".join(cues))


def format_mavic_cue(pose):
    ((longitude, latitude),) = to_lonlat([pose.east, pose.north])
    return (
        f"[focal_len: {FOCAL_PX * 43.27 / 800:.2f}] [latitude: {latitude:.7f}]"
        + f" [longitude: {longitude:.7f}] [rel_alt: {pose.height} abs_alt: 80.0]"
    )
