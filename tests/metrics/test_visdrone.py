"""The VisDrone protocol, checked against known values and a naive reference implementation."""

import numpy as np
import pytest

from tests.support.scenes import make_scene, save_photo, write_text


def save_visdrone(targets_by_image, results):
    for index, (targets, predictions) in enumerate(zip(targets_by_image, results, strict=True)):
        save_photo(f"d/images/{index}.png", make_scene(200, 200, []))
        for path, rows, suffix in (
            (f"d/annotations/{index}.txt", targets, "0,0"),
            (f"found/{index}.txt", predictions, "-1,-1"),
        ):
            write_text(path, "".join(f"{','.join(map(str, row))},{suffix}\n" for row in rows))


def compute_reference_scores(targets_by_image, results, iou, max_detections):
    """Return AP and recall, averaged over classes weighted by their image counts."""
    outcomes, totals, weights = ([[] for _ in range(11)] for _ in range(3))
    for targets, predictions in zip(targets_by_image, results, strict=True):
        region = np.zeros((400, 400), bool)
        for x, y, w, h, *_ in (row for row in targets if row[5] == 0):
            region[y - 1 : y + h, x - 1 : x + w] = True
        targets, predictions = (
            [r for r in rows if region[r[1] : r[1] + r[3], r[0] : r[0] + r[2]].mean() < 0.5]
            for rows in (targets, predictions)
        )
        for class_id in range(1, 11):
            class_targets, used = [row for row in targets if row[5] == class_id], set()
            totals[class_id] += class_targets
            weights[class_id] += [1] if class_targets else []
            for x, y, w, h, score, _ in sorted(
                (r for r in predictions[:max_detections] if r[5] == class_id), key=lambda r: -r[4]
            ):
                best = None
                for index, (tx, ty, tw, th, is_counted, _) in enumerate(class_targets):
                    intersection = max(0, min(x + w, tx + tw) - max(x, tx)) * max(
                        0, min(y + h, ty + th) - max(y, ty)
                    )
                    overlap = intersection / (
                        w * h + tw * th - intersection if is_counted else w * h
                    )
                    if overlap >= iou and index not in used:
                        best = max(best or (), (is_counted, overlap, index))
                if not best or best[0]:
                    outcomes[class_id].append((-score, bool(best)))
                    used |= {best[2]} if best else set()
    rows = []
    for class_id in range(1, 11):
        hits = [hit for _, hit in sorted(outcomes[class_id])]
        precisions = [sum(hits[: n + 1]) / (n + 1) for n in range(len(hits))]
        area = sum(max(precisions[n:]) for n, hit in enumerate(hits) if hit)
        rows += (
            [(area / len(totals[class_id]), sum(hits) / len(totals[class_id]))]
            * len(weights[class_id])
            if totals[class_id]
            else []
        )
    return np.mean(rows, axis=0)


@pytest.mark.parametrize("seed", range(4))
def test_random_scenes_match_reference(uavcv, seed):
    rng, targets_by_image, results = np.random.default_rng(seed), [], []
    for index in range(4):
        boxes = np.hstack([rng.integers(5, 160, (20, 2)), rng.integers(15, 40, (20, 2))])
        class_ids = rng.choice([0, 1, 4, 11, 5 + index % 2], 20)
        is_counted = (rng.random(20) > 0.15) & (class_ids % 11 > 0)
        targets_by_image.append(np.column_stack([boxes, is_counted, class_ids]).tolist())
        predictions = np.tile(boxes, (2, 1)) + rng.integers(-3, 4, (40, 4))
        predicted_ids = np.where(np.tile(class_ids, 2) % 11, np.tile(class_ids, 2), 4).tolist()
        results.append(
            [
                [*box, rng.random(), class_id]
                for box, class_id in zip(predictions.tolist(), predicted_ids, strict=True)
            ]
        )
    save_visdrone(targets_by_image, results)
    report = uavcv("eval found --truth d --protocol visdrone --json").json
    scores_by_limit = {
        max_detections: np.array(
            [
                compute_reference_scores(targets_by_image, results, iou / 100, max_detections)
                for iou in range(50, 100, 5)
            ]
        )
        for max_detections in (1, 10, 500)
    }
    expected = {
        "map50": scores_by_limit[500][0, 0],
        "map75": scores_by_limit[500][5, 0],
        "map": scores_by_limit[500][:, 0].mean(),
    }
    expected |= {
        f"mar{max_detections}": scores[:, 1].mean()
        for max_detections, scores in scores_by_limit.items()
    }
    assert {key: report[key] for key in expected} == pytest.approx(expected, abs=2e-6)


@pytest.mark.parametrize("protocol", ["dense", "coco", "visdrone"])
def test_detection_in_ignored_region_is_not_false_positive(uavcv, protocol):
    save_visdrone(
        [[[0, 0, 90, 90, 0, 0], [100, 100, 20, 20, 1, 4]]],
        [[[10, 10, 20, 20, 0.9, 4], [100, 100, 20, 20, 0.5, 4]]],
    )
    report = uavcv(f"eval found --truth d --protocol {protocol} --json").json
    assert (report["map"], report["precision"], report["protocol"], len(report["classes"])) == (
        1,
        1,
        protocol,
        10,
    )
    assert protocol in uavcv(f"eval found --truth d --protocol {protocol}").stdout


@pytest.mark.parametrize(("left", "expected"), [(44, 1), (43, 0.5), (65, 1), (66, 0.5)])
def test_ignored_region_includes_the_column_to_its_left(uavcv, left, expected):
    """The toolkit ignores the columns 49 to 69, and a box with 5 of its 10 columns there."""
    save_visdrone(
        [[[50, 50, 20, 20, 0, 0], [100, 100, 20, 20, 1, 4]]],
        [[[left, 55, 10, 10, 0.9, 4], [100, 100, 20, 20, 0.5, 4]]],
    )
    assert uavcv("eval found --truth d --protocol visdrone --json").json["map50"] == expected


def test_only_first_500_rows_are_scored(uavcv):
    save_visdrone(
        [[[100, 100, 20, 20, 1, 4]]], [[[0, 0, 5, 5, 0.1, 1]] * 500 + [[100, 100, 20, 20, 0.9, 4]]]
    )
    assert uavcv("eval found --truth d --protocol visdrone --json").json["map50"] == 0
