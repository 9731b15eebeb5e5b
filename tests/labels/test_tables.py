"""CSV files and workbooks with the columns of other software."""

import numpy as np
import pyogrio.raw
import pytest
import rasterio
from pyproj import CRS, Transformer

from tests.support.scenes import make_scene, save_photo, save_raster, write_text

BOX = [20, 5, 60, 35]
STEMS = [[30, 10], [75.5, 40]]


@pytest.fixture(autouse=True)
def save_image():
    save_photo("d/a.jpg", make_scene(100, 50, []))


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("Image Name,Class,x_min,y_min,x_max,y_max", "a.jpg,car,20,5,60,35"),
        ("file;category;x1;y1;x2;y2", "a.jpg;car;20,0;5;60;35"),
        ("img\tspecies\tleft\ttop\twidth\theight", "a.jpg\tcar\t20\t5\t40\t30"),
        ("image,label,x_center,y_center,w,h", "a.jpg,car,40,20,40,30"),
        ("image,label,x,y,width,height", "a.jpg,car,20,5,40,30"),
        ("ImageID,LabelName,XMin,XMax,YMin,YMax", "a,car,0.2,0.6,0.1,0.7"),
        (
            "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height",
            "car,40,10,80,60,a.jpg,200,100",
        ),
        ("image_path,label,geometry", 'a.jpg,car,"POLYGON ((20 5, 60 5, 60 35, 20 35, 20 5))"'),
        ("", "a.jpg,20,5,60,35,car"),
        ("images,class_id,name,x1,y1,x2,y2", "a.jpg,3,car,20,5,60,35"),
    ],
    ids=range(10),
)
def test_box_columns_are_recognized(uavcv, header, row):
    write_text("d/labels.csv", f"{header}\n{row}\n")
    (record,) = uavcv("filter d").objects
    assert (record["image"], record["label"], record["box"]) == ("d/a.jpg", "car", BOX)
    assert "outline" not in record


def test_ultralytics_box_cell_has_two_or_four_corners(uavcv):
    corners = {"x1": 20, "y1": 5, "x2": 60, "y2": 35}
    oriented = {"x1": 30, "x2": 60, "x3": 50, "x4": 20, "y1": 5, "y2": 15, "y3": 35, "y4": 25}
    rows = "".join(f'car,2,0.9,"{box}"\n' for box in (corners, oriented))
    write_text("d/a.csv", f"name,class,confidence,box\n{rows}")
    objects = uavcv("filter d/a.csv").objects
    assert [(o["label"], o["score"], o["box"]) for o in objects] == [("car", 0.9, BOX)] * 2
    assert objects[1]["oriented_box"] == [[30, 5], [60, 15], [50, 35], [20, 25]]


@pytest.mark.parametrize(
    ("text", "fragment"),
    [
        ("image,label,x,y,w,h\na.jpg,car,40,20,20,10", "corner or the center"),
        ('image,label,bbox\na.jpg,car,"[5, 5, 20, 20]"', "size or in a corner"),
        ("image,label,cx,cy,w,h,angle\na.jpg,car,40,20,20,10,1", "angle"),
        ("label,xmin,ymin,xmax,ymax\ncar,1,2,3,4", "--images"),
        ("species,x,y\noak,400012.5,3284990", "epsg"),
        ("species,x,y\noak,3.125,4.5\nash,20.5,31", "--images"),
        ("image,label,x,y\na.jpg,oak,400012.5,3284990", "not on"),
        ("label,lat,lon\noak,400012.5,3284990", "line 2"),
        ('image,label,wkt\na.jpg,road,"LINESTRING (0 0, 9 9)"', "LineString"),
        ("image,label,wkt\na.jpg,road,POLYGON (", "line 2"),
        ("species,lat,lon\noak,10,20\nTotal,10,20", "line 3"),
    ],
    ids=range(11),
)
def test_ambiguous_table_error_names_the_cause(uavcv, text, fragment):
    write_text("d/labels.csv", text)
    assert uavcv("filter d/labels.csv", status=1).has_message("labels.csv", fragment)


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("Confidence", ("0.9", "0.2"), [0.9, 0.2]),
        ("pred_score", ("0.9", "0.2"), [0.9, 0.2]),
        ("conf", ("90", "20"), [0.9, 0.2]),
        ("score", ("90%", "2%"), [0.9, 0.02]),
        ("confidence", ("high", "low"), [None, None]),
        ("confidence", ("3", "1"), [None, None]),
    ],
)
def test_score_column_is_recognized(uavcv, name, cells, expected):
    rows = "".join(f"a.jpg,car,20,5,60,35,{cell}\n" for cell in cells)
    write_text("d/labels.csv", f"image,label,xmin,ymin,xmax,ymax,{name}\n{rows}")
    assert [o.get("score") for o in uavcv("filter d").objects] == expected


def test_bbox_cell_ends_in_a_size_if_it_cannot_be_a_corner(uavcv):
    write_text(
        "d/labels.csv", 'image_id,label,bbox\na,car,"[20, 5, 40, 30]"\na,car,"[50, 5, 9, 9]"'
    )
    assert uavcv("filter d").boxes == [BOX, [50, 5, 59, 14]]


def test_deepforest_polygon_is_the_outline_of_its_box(uavcv):
    row = 'a.jpg,20,5,60,35,Tree,"POLYGON ((20 5, 60 5, 20 35, 20 5))"'
    write_text("d/labels.csv", f"image_path,xmin,ymin,xmax,ymax,label,geometry\n{row}")
    (record,) = uavcv("filter d").objects
    assert (record["box"], record["area_px"], "geometry" in record) == (BOX, 600, False)


def test_photo_positions_in_a_directory_are_not_labels(uavcv):
    write_text("d/geotags.csv", "image,longitude,latitude,x,y\na.jpg,10.5,50.5,1,2")
    assert uavcv("filter d", status=1).has_message("no labels")


@pytest.mark.parametrize("system", ["pixels", "raster", "epsg", "prj", "lonlat", "degrees", "wkt"])
def test_stem_map_lands_on_its_pixels(uavcv, system):
    with rasterio.open(save_raster("ortho.tif", make_scene(100, 50, []))) as raster:
        crs, points = CRS(raster.crs), [raster.transform @ tuple(point) for point in STEMS]
    target_crs = {"lonlat": 4326, "degrees": 4326, "epsg": 3857, "prj": 3857}.get(system, crs)
    points = list(Transformer.from_crs(crs, target_crs, always_xy=True).itransform(points))
    header, row_format = {
        "raster": ("Easting (m),Northing (m)", "{},{}"),
        "epsg": ("x,y,EPSG", "{},{},3857"),
        "lonlat": ("Lat,Long", "{1},{0}"),
        "wkt": ("WKT", "POINT Z ({} {} 12)"),
    }.get(system, ("X,Y", "{},{}"))
    rows = (f"oak,{row_format.format(*p)}\n" for p in (STEMS if system == "pixels" else points))
    write_text("stems.csv", f"Species,{header}\n{''.join(rows)}")
    if system == "prj":
        write_text("stems.prj", CRS(3857).to_wkt("WKT1_ESRI"))
    objects = uavcv("filter stems.csv --images ortho.tif").objects
    assert [o["label"] for o in objects] == ["oak", "oak"]
    np.testing.assert_allclose([o["point"] for o in objects], STEMS, atol=0.02)


def save_sheet(path, name, **columns):
    arrays = [
        np.array(values, object if isinstance(values[0], str) else None)
        for values in columns.values()
    ]
    pyogrio.raw.write(path, None, arrays, list(columns), layer=name, append=name != "notes")


@pytest.mark.parametrize("suffix", ["xlsx", "ods"])
def test_workbook_sheet_with_objects_is_read(uavcv, suffix):
    path = f"d/survey.{suffix}"
    columns = {"image": ["a.jpg"], "label": [7], "xmin": [20.125], "ymin": [5]}
    save_sheet(path, "notes", text=["flown at noon"])
    save_sheet(path, "north", **columns, xmax=[60], ymax=[35])
    assert [(o["label"], o["box"]) for o in uavcv(f"filter {path}").objects] == [
        ("7", [20.125, 5, 60, 35])
    ]
    save_sheet(path, "south", **columns, xmax=[70], ymax=[35])
    assert uavcv(f"filter {path}", status=1).has_message(f"{path}#north")
    assert uavcv(f"filter {path}#south").boxes == [[20.125, 5, 70, 35]]


def test_workbook_text_with_ambiguous_separator_is_rejected(uavcv):
    save_sheet(
        "a.xlsx", "notes", image=["a.jpg"], xmin=["1.200"], ymin=[0.5], xmax=[1300], ymax=[9]
    )
    assert uavcv("filter a.xlsx", status=1).has_message("row 2", "'1.200' may be 1200")
