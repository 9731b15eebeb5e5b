"""Synthetic images with ground truth, and an exact detector of their red rectangles."""

import json
from itertools import product
from pathlib import Path

import cv2
import numpy as np
import onnx
import onnx.parser
import rasterio
import shapely
from PIL import Image
from rasterio.transform import from_origin

UTM = {"crs": "EPSG:32617", "transform": from_origin(404000, 3285000, 0.1, 0.1)}
BACKGROUND, RED = (60, 60, 60), (240, 40, 40)


def make_scene(width, height, boxes, background=BACKGROUND, foreground=RED, dtype="uint8"):
    pixels = np.empty((height, width, len(background)), dtype)
    pixels[:] = background
    for x0, y0, x1, y1 in boxes:
        pixels[y0:y1, x0:x1] = foreground
    return pixels


def make_terrain(width, height, seed=0):
    """Return an RGB image of multi-scale noise with no repeated regions."""
    rng = np.random.default_rng(seed)
    layers = (rng.random((height // cell + 2, width // cell + 2, 3), "f4") for cell in (3, 9, 27))
    total = sum(
        cv2.resize(layer, (width, height), interpolation=cv2.INTER_CUBIC) for layer in layers
    )
    return ((total - 0.5) * 127).clip(1, 254).astype("uint8")


def write_text(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(text.encode())


def read_tree(directory):
    """Map the relative path of each file in `directory` to its content."""
    files = (path for path in sorted(Path(directory).rglob("*")) if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


def save_coco(path, annotations_by_image, names=("tree",), size=(100, 50)):
    """Write a COCO file from annotations by file name. The default category is the first."""
    names = names if isinstance(names, dict) else dict(enumerate(names, 1))
    annotations = [
        {"image_id": index, "category_id": min(names), **annotation}
        for index, image_annotations in enumerate(annotations_by_image.values())
        for annotation in image_annotations
    ]
    document = {
        "images": [
            {"id": index, "file_name": name, "width": size[0], "height": size[1]}
            for index, name in enumerate(annotations_by_image)
        ],
        "categories": [{"id": key, "name": name} for key, name in names.items()],
        "annotations": [{"id": n, **annotation} for n, annotation in enumerate(annotations, 1)],
    }
    write_text(path, json.dumps(document))


def save_photo(path, pixels, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, quality=100, subsampling=0, **options)
    return path


def save_raster(path, pixels, driver="GTiff", descriptions=None, **profile):
    height, width, count = pixels.shape
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    shape = {"width": width, "height": height, "count": count, "dtype": pixels.dtype}
    with rasterio.open(path, "w", driver, **shape, **(UTM | profile)) as file:
        file.write(pixels.transpose(2, 0, 1))
        if descriptions:
            file.descriptions = descriptions
    return path


def save_voc(path, boxes, label="tree", filename="stale.jpg"):
    corners = ("xmin", "ymin", "xmax", "ymax")
    items = "".join(
        f"<object><name>{label}</name><bndbox>"
        + "".join(f"<{name}>{value}</{name}>" for name, value in zip(corners, box, strict=True))
        + "</bndbox></object>"
        for box in boxes
    )
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(f"<annotation><filename>{filename}</filename>{items}</annotation>")


def save_yolo(root, splits, image_size=96, seed=0, **colors):
    """Write a YOLO dataset of `splits[name]` images per split, each with two red rectangles."""
    rng = np.random.default_rng(seed)
    for split, count in splits.items():
        (root / "labels" / split).mkdir(parents=True)
        (root / "images" / split).mkdir(parents=True)
        for index in range(count):
            corners = rng.integers(2, image_size // 2 - 30, (2, 2)) + np.array(
                [[0], [image_size // 2]]
            )
            boxes = np.hstack([corners, corners + rng.integers(16, 28, (2, 2))])
            pixels, name = (
                make_scene(image_size, image_size, boxes, **colors),
                root / "images" / split / str(index),
            )
            if pixels.dtype == np.uint8:
                save_photo(name.with_suffix(".png"), pixels)
            else:
                save_raster(name.with_suffix(".tif"), pixels)
            rows = (
                np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]])
                / image_size
            )
            np.savetxt(root / "labels" / split / f"{index}.txt", rows, "0 %f %f %f %f")
    split_lines = "".join(f"{split}: images/{split}\n" for split in splits)
    (root / "data.yaml").write_text(f"{split_lines}names: [tree]\n")
    return root


CLASS_COLORS = {"Grass": (60, 140, 50), "Sand": (210, 190, 140), "Water": (30, 70, 160)}
LEGEND = {"Grass": (0, 255, 0), "Sand": (255, 255, 0), "Water": (0, 0, 255)}


def make_class_map(width, height, seed=0, cell_size=40, class_count=3):
    """Return a (height, width) grid of square cells with random class indices from 1."""
    cells = np.random.default_rng(seed).integers(
        1, class_count + 1, (height // cell_size + 1, width // cell_size + 1)
    )
    return cells.repeat(cell_size, 0).repeat(cell_size, 1)[:height, :width].astype("uint8")


def render_class_map(classes, seed=0, noise=6):
    """Render class indices in `CLASS_COLORS`, with noise. Index 0 is gray."""
    colors = np.array([(120, 120, 120), *CLASS_COLORS.values()])[classes]
    offsets = np.random.default_rng(seed).integers(-noise, noise + 1, colors.shape)
    return (colors + offsets).astype("uint8")


def save_landcover_dataset(root, class_maps, images=None):
    """Write a mask dataset with one image per class map."""
    rows = "".join(f"{name},#{bytes(color).hex()}\n" for name, color in LEGEND.items())
    write_text(f"{root}/legend.csv", f"name,color\n{rows}")
    for n, classes in enumerate(class_maps):
        save_photo(f"{root}/images/{n}.png", images[n] if images else render_class_map(classes, n))
        save_photo(f"{root}/masks/{n}.png", np.uint8([(0, 0, 0), *LEGEND.values()])[classes])
    return root


def save_classification_dataset(root, count=6, image_size=40, names=tuple(CLASS_COLORS), seed=0):
    """Write one directory of images per class in `names`."""
    for name, n in product(names, range(count)):
        classes = np.full((image_size, image_size), list(CLASS_COLORS).index(name) + 1)
        save_photo(f"{root}/{name}/{name}{n}.png", render_class_map(classes, seed + n, noise=25))
    return root


def make_polygon_record(image, shape, label="tree", score=0.9, **extra):
    parts = shapely.geometry.mapping(shapely.MultiPolygon(shapely.get_parts(shape)))
    return make_record(image, shape.bounds, label, score, outline=parts["coordinates"], **extra)


def get_polygon(properties):
    return shapely.geometry.shape({"type": "MultiPolygon", "coordinates": properties["outline"]})


def make_record(image, box, label="tree", score=0.9, geometry=None, **extra):
    properties = {"image": image, "label": label, "score": score, "box": list(box), **extra}
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def make_metadata_record(image, status="ok", **extra):
    properties = {"kind": "picture", "image": image, "status": status, **extra}
    return {"type": "Feature", "geometry": None, "properties": properties}


def to_json_lines(*features):
    return "".join(json.dumps(feature) + "\n" for feature in features)


def make_feature_collection(*rings, label="tree", **extra):
    features = [
        {
            "type": "Feature",
            "geometry": {"type": "Polygon", "coordinates": [ring]},
            "properties": {"Class": label},
        }
        for ring in rings
    ]
    return json.dumps({"type": "FeatureCollection", "features": features, **extra})


# At a rectangle's top-left corner, its size is the distance to the next non-red pixel.
_ORACLE = """
<ir_version: 8, opset_import: ["" : 17]>
oracle (float[1, 3, height, width] images) => (float[1, 5, positions] output0)
<float[1, 3, 1, 1] redness = {1, -1, 0}, float least = {LEAST}, float one = {1}, float two = {2},
 float sure = {0.9}, float far = {1000000}, float[1, 1, 2, 2] corner = {0, -1, -1, 1},
 int64 across = {3}, int64 down = {2}, int64[3] flat = {1, 5, -1},
 int64[8] right = {0, 0, 0, 0, 0, 0, 0, 1}, int64[8] below = {0, 0, 0, 0, 0, 0, 1, 0}>
{
  difference = Conv(images, redness)
  is_red = Greater(difference, least)
  red = Cast<to = 1>(is_red)
  edges = Conv<pads = [1, 1, 0, 0]>(red, corner)
  corners = Relu(edges)
  score = Mul(corners, sure)
  nothing = Sub(red, red)
  ones = Add(nothing, one)
  x0 = CumSum<exclusive = 1>(ones, across)
  y0 = CumSum<exclusive = 1>(ones, down)
  hidden = Mul(red, far)
  AXES
  table = Concat<axis = 1>(centre_x, centre_y, size_x, size_y, score)
  output0 = Reshape(table, flat)
}
"""
_AXIS = """
  wide_A = Pad(hidden, SIDE)
  zero_A = Sub(wide_A, wide_A)
  one_A = Add(zero_A, one)
  place_A = CumSum<exclusive = 1>(one_A, WAY)
  cost_A = Add(place_A, wide_A)
  gain_A = Neg(cost_A)
  best_A = MaxPool<kernel_shape = KERNEL, pads = PADS>(gain_A)
  end_A = Neg(best_A)
  size_A = Sub(end_A, A0)
  sum_A = Add(end_A, A0)
  centre_A = Div(sum_A, two)
"""
MAX_OBJECT_PX = 64


# One prototype, which is positive where a pixel is blue.
_SEGMENTATION_EDITS = {
    "5, positions] output0": "6, positions] output0, float[1, 1, h, w] output1",
    "{1, 5, -1},": "{1, 6, -1}, float[1, 3, 1, 1] blueness = {0, 0, 1}, float[1] half = {-0.5},",
    "size_y, score)": "size_y, score, ones)\n  output1 = Conv(images, blueness, half)",
}


def save_oracle(path, threshold=0.3, with_masks=False, **card):
    """Write an ONNX detector of rectangles up to 64 px where red - green > `threshold`.

    If `with_masks`, each object's mask is the blue part of its rectangle.
    """
    kernel_size, padding = MAX_OBJECT_PX + 1, MAX_OBJECT_PX - 1
    axes = [
        ("x", "right", "across", [1, kernel_size], [0, 0, 0, padding]),
        ("y", "below", "down", [kernel_size, 1], [0, 0, padding, 0]),
    ]
    body = ""
    for axis, pad_name, axis_name, kernel, pads in axes:
        text = _AXIS.replace("_A", f"_{axis}").replace("A0", f"{axis}0").replace("SIDE", pad_name)
        body += (
            text.replace("WAY", axis_name).replace("KERNEL", str(kernel)).replace("PADS", str(pads))
        )
    text = _ORACLE.replace("AXES", body).replace("LEAST", str(threshold))
    for old, new in _SEGMENTATION_EDITS.items() if with_masks else ():
        text = text.replace(old, new)
    model = onnx.parser.parse_model(text)
    card = {"version": 1, "classes": ["tree"], **card}
    onnx.helper.set_model_props(model, {"uavcv": json.dumps(card)})
    onnx.save(model, path)
    return path


def compute_psnr(a, b):
    """Return the PSNR in decibels, for values from 0 to 1."""
    return -10 * np.log10(np.mean((np.asarray(a, float) - b) ** 2) + 1e-20)
