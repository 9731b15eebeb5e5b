"""Land cover as class rasters and as regions."""

from pathlib import Path

import numpy as np
import pytest
import rasterio
import shapely
from PIL import Image
from rasterio import features

from tests.support.scenes import (
    LEGEND,
    UTM,
    get_polygon,
    make_class_map,
    make_terrain,
    render_class_map,
    save_landcover_dataset,
    save_photo,
    save_raster,
)
from uavcv.imagery import windowed_polygonize
from uavcv.imagery.polygonize import Regions, polygonize, rasterize
from uavcv.imagery.windows import Window, split_into_blocks, split_into_strips
from uavcv.landcover.model import LandCoverModel


@pytest.fixture
def run_classify(uavcv, color_table):
    return lambda arguments, **options: uavcv(f"classify -m {color_table} {arguments}", **options)


def read_class_ids(path):
    with rasterio.open(path) as file:
        return file.read(1)


@pytest.mark.parametrize("name", ["map.tif", "map.png"])
def test_class_raster_has_georeference_palette_and_areas(run_classify, name):
    save_raster("a.tif", render_class_map(ground_truth := make_class_map(322, 201, 7)))
    areas = run_classify(f"a.tif -o {name} --json").json["areas"]
    with rasterio.open(name) as file:
        assert (file.crs, file.transform) == (UTM["crs"], UTM["transform"])
        assert [file.colormap(1)[n][:3] for n in (1, 2, 3)] == list(LEGEND.values())
    assert (read_class_ids(name) == ground_truth).mean() > 0.98
    for class_id, area in enumerate(areas.values(), 1):
        assert area["area_px"] == (read_class_ids(name) == class_id).sum()
        assert area["area_m2"] == pytest.approx(area["area_px"] * 0.01, rel=0.002)
    result = run_classify(f"a.tif -o {name}")
    assert (
        result.stdout == f"{name}\n"
        and f"Water: {areas['Water']['area_m2']:,.1f} m2" in result.stderr
    )


def test_regions_keep_holes_and_ground_areas(run_classify):
    ground_truth = np.full((200, 200), 2)
    ground_truth[40:160, 40:160], ground_truth[80:120, 80:120] = 3, 1
    mercator = rasterio.Affine(0.2, 0, 0, 0, -0.2, 8_399_738)  # At 60 N, 0.1 m on the ground.
    save_raster("a.tif", render_class_map(ground_truth), crs="EPSG:3857", transform=mercator)
    result = run_classify("a.tif")
    (lake,) = (record for record in result.objects if record["label"] == "Water")
    assert len(result.objects) == 3 and len(get_polygon(lake).geoms[0].interiors) == 1
    assert lake["area_m2"] == pytest.approx((120**2 - 40**2) * 0.01, rel=0.02)
    assert lake["score"] == result.metadata_records[0]["reliability"]["Water"] > 0.9
    assert result.metadata_records[0]["areas"]["Water"]["area_px"] == lake["area_px"]
    assert sum(record["area_px"] for record in result.objects) == 200 * 200


@pytest.mark.parametrize("layout", [{"tiled": True}, {"blockysize": 1}])
def test_windowed_output_matches_whole_image(run_classify, color_table, layout):
    for image in (make_terrain(4203, 70), make_terrain(70, 4203)):
        save_raster("a.tif", image, **layout)
        run_classify("a.tif -o map.tif")
        assert (read_class_ids("map.tif") == LandCoverModel.load(color_table).lookup(image)).all()


@pytest.mark.parametrize("preset", ["", "--preset paper"])
def test_concurrent_strips_match_whole_window(run_classify, preset):
    save_raster("a.tif", make_terrain(901, 901))
    for jobs in (1, 3):
        run_classify(f"a.tif {preset} -j {jobs} -o {jobs}.tif")
    assert (read_class_ids("1.tif") == read_class_ids("3.tif")).all()


def test_region_is_merged_across_windows(run_classify):
    ground_truth = np.full((120, 4300), 2)
    ground_truth[40:80, 40:-40] = 3
    save_raster("a.tif", render_class_map(ground_truth))
    assert sorted(record["label"] for record in run_classify("a.tif").objects) == ["Sand", "Water"]


@pytest.mark.parametrize("seed", range(12))
def test_windowed_polygonize_matches_whole_image(monkeypatch, seed):
    classes, bounds = (
        make_class_map(61, 47, seed, 1 + seed % 3) % (2 + seed % 2),
        Window(0, 0, 61, 47),
    )

    def polygonize_windows():
        windows = (
            split_into_blocks(bounds, 9 + seed) if seed % 3 else split_into_strips(bounds, 300)
        )
        batches = windowed_polygonize.polygonize_windows(
            ((w, classes[w.get_slices(bounds)]) for w in windows), bounds
        )
        return Regions(*map(np.concatenate, zip(*batches, strict=True)))

    def to_canonical(regions):
        return sorted(
            (value, *s.bounds, s.area, s.length) for s, value in zip(*regions, strict=True)
        )

    assert to_canonical(merged := polygonize_windows()) == to_canonical(polygonize(classes))
    assert shapely.is_valid(merged.polygons).all() and (rasterize(*merged, bounds) == classes).all()
    monkeypatch.setattr(windowed_polygonize, "MAX_VERTICES", 20)
    assert len(polygonize_windows().polygons) > len(merged.polygons)
    assert (rasterize(*polygonize_windows(), bounds) == classes).all()


@pytest.mark.parametrize("seed", range(10))
def test_polygonize_matches_gdal(seed):
    rng = np.random.default_rng(seed)
    for _ in range(40):
        fractions = rng.dirichlet(np.ones(rng.integers(1, 5)))
        values = rng.choice(len(fractions), rng.integers(1, 40, 2), p=fractions).astype(np.uint8)
        gdal_shapes = features.shapes(
            values, values != 0, transform=rasterio.Affine.translation(3, 5)
        )
        expected = [
            (shapely.geometry.shape(shape).normalize().wkb, value) for shape, value in gdal_shapes
        ]
        shapes, class_ids = polygonize(values, 3, 5)
        actual = zip(shapely.to_wkb(shapely.normalize(shapes)), class_ids, strict=True)
        assert sorted(actual) == sorted(expected) and shapely.is_valid(shapes).all()


@pytest.mark.parametrize("preset", ["", "--preset paper"])
def test_nodata_has_no_class_or_area(run_classify, preset):
    alpha = np.uint8(np.arange(300) >= 110).repeat(150).reshape(300, 150).T * np.uint8(255)
    image = render_class_map(np.full((150, 300), 1)) * (alpha[..., None] > 0)
    save_raster("a.tif", np.dstack([image, alpha]), photometric="RGB", alpha="yes")
    areas = run_classify(f"a.tif {preset} -o map.tif --json").json["areas"]
    assert (read_class_ids("map.tif") == np.where(alpha, 1, 255)).all()
    assert (areas["Grass"]["area_px"], areas["Grass"]["share"]) == (150 * 190, 1)
    with rasterio.open("map.tif") as file:
        assert file.nodata == 255
    assert run_classify(f"a.tif {preset}").boxes == [[110, 0, 300, 150]]


def test_black_border_is_nodata_unless_black_is_class(uavcv, run_classify):
    ground_truth = np.where(np.arange(200) < 80, 3, np.full((100, 200), 2))
    image = render_class_map(ground_truth) * (ground_truth == 2)[..., None]
    image[40:50, 140:150] = 0  # A shadow.
    save_raster("a.tif", image)
    run_classify("a.tif -o map.tif")
    assert ((read_class_ids("map.tif") == 255) == (ground_truth == 3)).all()
    uavcv(f"lct build {save_landcover_dataset('d', [ground_truth], [image])} -o black.lct")
    uavcv("classify a.tif -m black.lct -o map.tif")
    assert (read_class_ids("map.tif")[:, :80] == 3).all()


def test_output_is_invariant_to_depth_and_orientation(run_classify):
    image, exif = render_class_map(make_class_map(200, 120)), Image.Exif()
    exif[0x0112] = 6
    save_photo("in/plain.png", image)
    save_photo("in/turned.png", np.rot90(image), exif=exif)
    save_raster("in/deep.tif", image * np.uint16(257))
    save_raster("in/float.tif", image / np.float32(255))
    paths = run_classify("in -o maps/").stdout.split()
    assert len(paths) == 4 and all(
        (read_class_ids(path) == read_class_ids(paths[0])).all() for path in paths
    )


def test_image_is_resampled_to_model_gsd(uavcv, run_classify):
    save_raster("a.tif", image := render_class_map(ground_truth := make_class_map(240, 200)))
    run_classify("a.tif -o labels.gpkg")
    uavcv("lct build labels.gpkg --images a.tif -o placed.lct")
    finer = UTM["transform"] * rasterio.Affine.scale(1 / 3)
    save_raster("fine.tif", image.repeat(3, 0).repeat(3, 1), transform=finer)
    uavcv("classify a.tif fine.tif -m placed.lct -o maps/")
    assert (
        read_class_ids("maps/fine.tif") == read_class_ids("maps/a.tif").repeat(3, 0).repeat(3, 1)
    ).mean() > 0.999
    assert (read_class_ids("maps/a.tif") == ground_truth).mean() > 0.98


def test_color_space_mismatch_warns(uavcv, run_classify):
    save_photo("a.png", render_class_map(ground_truth := make_class_map(200, 120)))
    uavcv("colorspace a.png --to log -o log.tif")
    assert run_classify("log.tif -o map.tif --json").has_message(
        "another color space", "srgb", "log"
    )
    assert (read_class_ids("map.tif") == ground_truth).mean() > 0.98


def test_directory_skips_masks_and_current_outputs_and_continues_on_error(run_classify):
    save_landcover_dataset("d", [make_class_map(80, 80, seed) for seed in range(2)])
    first = run_classify("d -o maps/")
    assert first.stdout.split() == ["maps/images/0.png", "maps/images/1.png"]
    modified_ns = Path("maps/images/0.png").stat().st_mtime_ns
    assert run_classify("d -o maps/") == first
    Path("d/images/1.png").write_bytes(Path("d/images/1.png").read_bytes()[:300])
    assert "1.png" in run_classify("d -o maps/", status=1).stderr
    assert Path("maps/images/0.png").stat().st_mtime_ns == modified_ns
    assert [record["status"] for record in run_classify("d", status=1).metadata_records] == [
        "ok",
        "failed",
    ]


def test_invalid_arguments_are_rejected(run_classify):
    save_photo("a.png", render_class_map(make_class_map(80, 80)))
    save_photo("b.png", render_class_map(make_class_map(80, 80)))
    assert run_classify("a.png b.png -o map.tif", status=2).has_message("one image")
    assert run_classify("a.png -o a.png", status=2).has_message("input")
    assert run_classify("a.png --set closing=0", status=2).has_message("--preset paper")
    run_classify("a.png -o map.png")
    assert run_classify("map.png", status=1).has_message("class raster")


def test_draw_shows_land_cover_and_ground_truth(uavcv, run_classify):
    ground_truth = np.repeat([[1], [3]], 200, 0).repeat(400, 1)
    save_landcover_dataset("d", [ground_truth], [render_class_map(np.full((400, 400), 2))])
    run_classify("d -o maps/")
    run_classify("d -o regions.geojsonl")
    for source in ("maps/images/0.png", "regions.geojsonl"):
        uavcv(f"draw {source} --truth d -o drawn.png")
        drawn = np.array(Image.open("drawn.png"), int)
        assert drawn.shape[0] == 400 and drawn.shape[1] >= 800
        tints = [
            drawn[y, x] - drawn[y, x].mean() for y, x in ((300, 200), (150, -100), (300, -100))
        ]
        assert tints[0][2] < -60 and tints[1].argmax() == 1 and tints[2].argmax() == 2
