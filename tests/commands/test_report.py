"""`report`, in headless Chromium."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import shapely
from PIL import ExifTags, Image
from playwright.sync_api import sync_playwright

from tests.support.flights import (
    make_located_record,
    make_orchard,
    save_shapes,
    simulate_flight,
    to_geojson_geometry,
)
from tests.support.scenes import (
    make_metadata_record,
    make_record,
    make_scene,
    save_photo,
    save_voc,
    to_json_lines,
)

HTML_INJECTION = "</script><img src=x onerror=alert(1)>"
OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=OFFLINE_FLAGS)


@pytest.fixture
def open_report(browser):
    page, errors = browser.new_page(offline=True, has_touch=True), []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("dialog", lambda dialog: errors.append(dialog.message))
    page.on(
        "request",
        lambda request: request.url.startswith(("file:", "data:")) or errors.append(request.url),
    )

    def open_page(name):
        page.goto(Path(name).resolve().as_uri())
        page.wait_for_selector("#map[data-zoom]")
        return page

    yield open_page
    page.close()
    assert not errors


def test_report_supports_filtering_zooming_and_selection(uavcv, open_report):
    stream, _ = simulate_flight("flight", make_orchard(9), 1, 2, gps_m=0, yaw_deg=0)
    predictions = uavcv(
        "dedupe", uavcv("locate", stream.replace('"tree"', f'"{HTML_INJECTION}"', 3)).stdout
    )
    uavcv("assess --grid 20 -o cells.geojson", predictions.stdout)
    uavcv(f"report --zones cells.geojson --title '{HTML_INJECTION}' -o a.html", predictions.stdout)
    page, count = open_report("a.html"), len(predictions.objects)
    assert page.inner_text("h1") == HTML_INJECTION and HTML_INJECTION in page.inner_text("#classes")
    assert page.inner_text("#summary").startswith(f"{count} of {count} objects")
    page.locator("#classes input").first.uncheck()
    assert page.locator("figure").count() == count - 3
    before = float(page.get_attribute("#map", "data-zoom"))
    page.locator("figure").nth(2).click()
    page.wait_for_selector(f"#map:not([data-zoom='{before}'])")
    center_pixel_script = (
        "c => [...c.getContext('2d').getImageData(c.width / 2, c.height / 2, 1, 1).data]"
    )
    for canvas in ("#map", "#chosen canvas"):  # The object is centered on both canvases.
        assert page.eval_on_selector(canvas, center_pixel_script)[:3] == pytest.approx(
            [240, 40, 40], abs=25
        )
    assert str(count) in page.inner_text("#zones tfoot").split()
    page.select_option("#figure", "count")
    page.wait_for_selector("#scale")
    page.locator("#zones tr").nth(1).click()
    assert "per_ha" in page.inner_text("#chosen")
    page.click("#map")
    page.fill("#score", "0.95")
    assert page.inner_text("#summary").startswith("0 of")


def read_rows(page, selector):
    rows = page.locator(f"{selector} tr").all()
    return [[cell.strip() for cell in row.locator("td").all_inner_texts()] for row in rows[1:]]


def count_map_pixels(page, color):
    script = """(canvas, color) => new Promise((resolve) => setTimeout(() => {
        const { data } = canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height);
        resolve(data.filter((_, n) => n % 4 == 0 && color.every((v, c) => data[n+c] == v)).length);
    }, 300))"""
    return page.eval_on_selector("#map", script, color)


@pytest.fixture
def client_report(uavcv, open_report):
    """Two hectares, with 30 palms in the western zone, and 10 palms and 10 gaps in the eastern."""
    points = [(5 + 3 * n, "palm") for n in range(30)] + [
        (105 + 4 * n, ("palm", "gap")[n % 2]) for n in range(20)
    ]
    records = [
        make_located_record(x, 50, 0.5, label, image="/home/ann/ortho.tif") for x, label in points
    ]
    for index, record in enumerate(records):
        record["properties"] |= {"height_m": index, "vigor": "low", "dsm": "/home/ann/dsm.tif"}
    footprint = to_geojson_geometry(shapely.box(0, 0, 200, 100))
    records.append(make_metadata_record("/home/ann/ortho.tif", footprint=footprint))
    attributes = [
        {"name": name, "path": "C:\\Users\\ann\\a.shp"} for name in ("West", HTML_INJECTION)
    ]
    save_shapes(
        "z.geojson",
        shapely.box(0, 0, 100, 100),
        shapely.box(100, 0, 200, 100),
        attributes=attributes,
    )
    Path("a.geojsonl").write_text(to_json_lines(*records))
    options = f"--notes '{HTML_INJECTION}' --date 2026-05-14 --color GAP=red --color palm=#00ff00"
    uavcv(f"report a.geojsonl --zones z.geojson {options} -o a.html")
    return open_report("a.html")


def test_report_opens_with_a_summary_and_hides_directories(client_report):
    page = client_report
    assert page.locator("dd").all_inner_texts() == ["2026-05-14", "2 ha", "50", "25", "1"]
    assert page.inner_text(".note") == HTML_INJECTION
    assert read_rows(page, "#class-table") == [
        ["gap", "10", "20.0%", "", "5"],
        ["palm", "40", "80.0%", "", "20"],
    ]
    assert read_rows(page, "#zones") == [
        ["West", "1", "30", "30", "30 (100.0%)", "0 (0.0%)", "a.shp"],
        [HTML_INJECTION, "1", "20", "20", "10 (50.0%)", "10 (50.0%)", "a.shp"],
        ["Total", "2", "50", "25", "40 (80.0%)", "10 (20.0%)", ""],
    ]
    page.click("#zones th:text('gap')")
    assert read_rows(page, "#zones")[1][0] == "West"
    assert not re.search(r"\bann\b", Path("a.html").read_text())


def test_report_colors_by_class_or_property(uavcv, client_report):
    page = client_report
    assert count_map_pixels(page, [0, 255, 0]) > 2 * count_map_pixels(page, [255, 0, 0]) > 0
    page.select_option("#color-by", "vigor")
    assert count_map_pixels(page, [0, 255, 0]) == 0 and page.inner_text("#legend") == "low"
    page.select_option("#color-by", "height_m")
    assert page.inner_text("#legend").split() == ["1", "48"]
    for option, status in (("--color-by size", 1), ("--color oak=red", 1), ("--color gap=rot", 2)):
        assert (
            option.split()[0]
            in uavcv(f"report a.geojsonl {option} -o b.html", status=status).stderr
        )


def test_report_fits_a_phone_and_a_sheet_of_paper(client_report):
    page, get_overflow = client_report, "node => node.scrollWidth - node.clientWidth"
    page.set_viewport_size({"width": 360, "height": 640})
    assert [page.eval_on_selector(s, get_overflow) for s in ("html", "#zones .wide")] == [0, 0]
    page.click("#fit")
    assert count_map_pixels(page, [0, 255, 0])
    zoom, box = float(page.get_attribute("#map", "data-zoom")), page.locator("#map").bounding_box()
    session = page.context.new_cdp_session(page)
    for event, distance in (("touchStart", 50), ("touchMove", 100)):
        touches = [{"x": 100 + n * distance, "y": box["y"] + 150, "id": n} for n in (0, 1)]
        session.send("Input.dispatchTouchEvent", {"type": event, "touchPoints": touches})
    page.wait_for_function("zoom => Math.abs(map.dataset.zoom / zoom - 2) < 0.1", arg=zoom)
    page.emulate_media(media="print")
    page.set_viewport_size({"width": 690, "height": 1000})  # A4 within its margins.
    assert page.eval_on_selector("html", get_overflow) == 0
    assert page.is_visible("#map") and not page.is_visible("#fit")
    assert len(re.findall(rb"/Type /Page\b", page.pdf(format="A4"))) <= 2


def test_report_has_the_capture_date_and_names_failures_without_directories(uavcv):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = "2025:06:07 10:00:00"
    Image.new("RGB", (64, 48)).save("a.jpg", exif=exif)
    failure = make_metadata_record(
        "/home/ann/b.jpg", "failed", error="/home/ann/b.jpg: is not on /home/ann/my dem/x.tif"
    )
    uavcv("report -o a.html", to_json_lines(make_metadata_record("a.jpg"), failure), status=1)
    page = Path("a.html.partial").read_text()
    assert "<dd>2025-06-07</dd>" in page and "<li>b.jpg: is not on x.tif</li>" in page


def test_report_shows_errors_as_a_gallery(uavcv, run_detect, open_report):
    boxes = [[9, 9, 40, 40], [60, 9, 90, 40]]
    run_detect(f"{save_photo('a.png', make_scene(200, 80, boxes))} -o a.geojsonl")
    targets = [make_record("a.png", box, "bush") for box in (boxes[0], [150, 40, 199, 79])]
    Path("truth.geojsonl").write_text(
        to_json_lines(*targets, make_metadata_record("a.png", classes=["tree"]))
    )
    uavcv("eval a.geojsonl --truth truth.geojsonl --errors errors.geojsonl")
    for inputs in ("a.geojsonl --errors errors.geojsonl", "errors.geojsonl"):
        uavcv(f"report {inputs} -o a.html")
        page = open_report("a.html")
        assert page.locator(".errors h2").all_inner_texts() == [
            "Missed: 1",
            "False positives: 1",
            "Wrong class: 1",
        ]
        images = page.eval_on_selector_all(
            ".errors img", "nodes => nodes.map(n => n.naturalWidth && n.alt)"
        )
        assert images == ["bush", "tree", "bush as tree"]
    assert uavcv("report a.geojsonl --errors a.geojsonl -o b.html", status=1).has_message(
        "eval --errors"
    )


def test_report_shows_unlocated_images_and_score_table(uavcv, run_detect, open_report):
    for name in ("a<b>&.png", "c.png"):
        save_photo(f"d/{name}", make_scene(99, 80, [[9, 9, 40, 40]]))
        save_voc(f"d/{name[:-4]}.xml", [[9, 9, 40, 40]])
    predictions = run_detect("d").stdout
    uavcv("eval --truth d -o plots.json", predictions)
    result = uavcv(
        "report --scores plots.json -o a.html",
        predictions
        + to_json_lines(
            make_record("gone.jpg", [0, 0, 9, 9]),
            {"type": "Feature", "properties": {"kind": "picture", "image": "gone.jpg"}},
        ),
    )
    assert result.has_message("gone.jpg")
    page = open_report("a.html")
    assert page.locator("#view option").all_inner_texts() == ["a<b>&.png", "c.png"]
    assert "1.000" in page.inner_text(".scores") and page.locator("figure").count() == 3


def test_report_counts_all_objects_and_maps_a_sample_of_too_many(uavcv):
    common, rare = (
        to_json_lines(make_record("a.png", [0, 0, 9, 9], label)) for label in ("a", "b")
    )
    uavcv("report -o a.html", common * 100_000 + rare * 3)
    page = Path("a.html").read_text()
    class_ids = json.loads(re.search(r'"class":(\[.*?\])', page)[1])
    assert "100,003" in page and "random sample" in page
    assert len(class_ids) < 51_000 and class_ids.count(1) == 3


def test_report_handles_100000_objects(uavcv, open_report):
    template = make_located_record(0, 0)
    rings = (
        np.mgrid[0:250, 0:400].reshape(2, -1).T[:, None] * 2e-5
        + template["geometry"]["coordinates"][0]
    )
    features = (
        {
            "type": "Feature",
            "geometry": {"type": "Polygon", "coordinates": [ring]},
            "properties": {"label": "tree", "score": n % 100 / 100},
        }
        for n, ring in enumerate(rings.tolist())
    )
    uavcv("report -o a.html", to_json_lines(*features))
    page = open_report("a.html")
    page.fill("#score", "0.5")
    assert page.inner_text("#summary").startswith("50,000 of 100,000")
    assert page.evaluate("document.querySelectorAll('*').length") < 500
