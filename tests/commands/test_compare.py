"""Tables of results."""

import csv
import io
import json
from pathlib import Path

import pytest
from scipy import stats

from tests.support.scenes import write_text


def format_result(f1, **tags):
    classes = {"oak": {"f1": f1 + 0.1}, "ash": {"f1": f1 - 0.1}}
    return json.dumps({"task": "boxes", "f1": f1, "recall": 0.5, "classes": classes, "tags": tags})


@pytest.fixture(autouse=True)
def result_files(use_temporary_directory):
    for model, scores in {"old": (0.2, 0.4, 0.6), "new": (0.6, 0.7, 0.8)}.items():
        for fold, f1 in enumerate(scores):
            write_text(f"r/{model}-{fold}.json", format_result(f1, model=model, fold=fold))


def test_table_has_means_stds_and_gains(uavcv):
    command = "compare r --rows model --over fold --baseline model=old --metric f1"
    assert uavcv(f"{command} --format md").stdout.splitlines()[2:] == [
        "| new | 0.700 (0.100) +0.300 |",
        "| old | 0.400 (0.200) |",
    ]
    assert "0.700 (0.100) +0.300" in uavcv(command).stdout
    uavcv(f"{command} -o t.csv")
    uavcv(f"{command} -o t.tex")
    assert Path("t.csv").read_text() == "model,f1,f1 std,f1 gain\nnew,0.7,0.1,0.3\nold,0.4,0.2,\n"
    assert r"old & 0.400 (0.200) \\" in Path("t.tex").read_text()


def test_class_is_usable_as_tag(uavcv):
    text = uavcv("compare r --rows class --cols model --over fold --format csv").stdout
    rows = {row["class"]: float(row["old"]) for row in csv.DictReader(io.StringIO(text))}
    assert list(rows.items()) == [("oak", 0.5), ("ash", 0.3), ("all", 0.4)]


def test_varying_tags_are_not_averaged(uavcv):
    cells = uavcv("compare r --rows model --metric f1 --json").json
    assert [cell["count"] for cell in cells] == [1] * 6


def test_results_load_from_stdin_and_with_bom(uavcv):
    write_text("bom.json", "\ufeff" + format_result(0.5, model="c"))
    piped = f"{format_result(0.1, model='a')}\r\n\r\n{format_result(0.2, model='b')}\n"
    cells = uavcv("compare - bom.json --metric f1 --json", piped).json
    assert [cell["mean"] for cell in cells] == [0.1, 0.2, 0.5]


@pytest.mark.parametrize(
    ("format_name", "expected"),
    [
        ("csv", "'=a|b_1 & [c]"),
        ("markdown", r"=a\|b\_1 \& \[c\]"),
        ("latex", r"=a\textbar{}b\_1 \& {[}c]"),
    ],
)
def test_tags_are_escaped(uavcv, format_name, expected):
    piped = format_result(0.5, model="=a|b_1 & [c]")
    assert expected in uavcv(f"compare - --rows model --format {format_name}", piped).stdout


def test_invalid_input_reports_cause(uavcv):
    assert uavcv("compare r --rows arch", status=2).has_message("arch", "model")
    assert uavcv("compare r --metric miou", status=2).has_message("miou")
    assert uavcv("compare r --baseline model=none", status=1).has_message("model=none")
    for text in ("", "{", "[1]", '{"images": []}', '{"f1": 1, "tags": 3}'):
        write_text("bad.json", text)
        assert uavcv("compare r bad.json", status=1).has_message("bad.json")
    write_text("r/old-0.json", format_result(float("nan"), model="old", fold=0))
    assert uavcv("compare r --over fold").has_message("fewer")


def test_relative_gain_is_fraction_of_baseline(uavcv):
    results = "".join(
        json.dumps({"f1": f1, "tags": {"m": m}}) for m, f1 in (("a", 0.4), ("b", 0.5))
    )
    assert (
        "| b | 0.500 +25.0% |"
        in uavcv("compare - --baseline m=a --relative --format md", results).stdout
    )


def test_means_require_every_fold_and_one_protocol(uavcv):
    Path("r/old-0.json").unlink()
    assert uavcv("compare r --over fold", status=1).has_message("model=old", "--allow-missing")
    assert "0.500" in uavcv("compare r --over fold --metric f1 --allow-missing").stdout
    results = (json.dumps({"f1": 1, "iou": iou, "tags": {"fold": iou}}) for iou in (0.4, 0.5))
    assert uavcv("compare - --over fold", "".join(results), 1).has_message("iou", "0.4, 0.5")


def test_interval_equals_paired_t_test(uavcv):
    bounds = stats.ttest_rel([0.6, 0.7, 0.8], [0.2, 0.4, 0.6]).confidence_interval()
    command = "compare r --rows model --over fold --baseline model=old --metric f1 --interval"
    new, old = uavcv(f"{command} --json").json
    assert (new["gain"] - new["margin"], new["gain"] + new["margin"]) == pytest.approx(bounds)
    assert "margin" not in old
    assert "+0.300 ±0.248" in uavcv(command).stdout
    assert r"+75.0\% $\pm$62.1\%" in uavcv(f"{command} --relative --format latex").stdout
    assert uavcv("compare r --over fold --interval", status=2).has_message("--baseline")


def test_interval_needs_paired_results(uavcv):
    write_text("r/new-2.json", format_result(0.8, model="new", fold=9))
    result = uavcv("compare r --over fold --baseline model=old --interval")
    assert result.has_message("--interval") and "±" not in result.stdout
