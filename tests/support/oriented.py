"""Synthetic oriented boxes, with OpenCV as the reference for their corners."""

import cv2
import numpy as np
import pyogrio.raw
import shapely
from shapely import affinity

from tests.support.scenes import RED, UTM, make_scene


def compute_corners(center_x, center_y, width, height, degrees):
    return cv2.boxPoints(((center_x, center_y), (width, height), degrees)).astype(float).round(3)


def make_oriented_scene(width, height, boxes):
    """Return an image with a red rectangle for each array of corners in `boxes`."""
    pixels, (y, x) = make_scene(width, height, []), np.indices((height, width)) + 0.5
    for corners in boxes:
        pixels[shapely.contains_xy(shapely.Polygon(corners), x, y)] = RED
    return pixels


def make_shape_record(image, label="car", **properties):
    properties = {"image": image, "label": label, **properties}
    return {"type": "Feature", "geometry": None, "properties": properties}


def compute_polygon_iou(first, second):
    first, second = shapely.Polygon(first), shapely.Polygon(second)
    return (first & second).area / (first | second).area


def compute_red_fraction(pixels, corners):
    """Return the fraction of red among the pixels inside `corners`."""
    y, x = np.indices(pixels.shape[:2]) + 0.5
    return (pixels[shapely.contains_xy(shapely.Polygon(corners), x, y), 0] > 150).mean()


def save_stem_map(path, shapes, **columns):
    """Write `shapes`, which are in the pixels of a raster from `save_raster`, in its CRS."""
    matrix = UTM["transform"].to_shapely()
    wkb = shapely.to_wkb([affinity.affine_transform(shape, matrix) for shape in shapes])
    values = [np.array(column, object) for column in columns.values()]
    pyogrio.raw.write(path, wkb, values, list(columns), geometry_type="Unknown", crs=UTM["crs"])
