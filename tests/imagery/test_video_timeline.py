"""Frame times of variable-frame-rate and truncated videos."""

from pathlib import Path

import numpy as np
import pytest

from tests.support.videos import make_numbered_frames, save_h264
from uavcv.imagery.files import open_image

VARIABLE_TIMES_S = [*np.arange(20) / 20, *(1 + np.arange(20) / 5)]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_variable_rate_frames_have_their_own_times(uavcv, name):
    save_h264(name, make_numbered_frames(40), VARIABLE_TIMES_S)
    for interval, indices in {"1s": [0, 20, 25, 30, 35], "1f": range(40)}.items():
        records = uavcv(f"info {name} --every {interval} --json").features
        assert [record["image"] for record in records] == [f"{name}#{n}" for n in indices]
    for index in [*np.random.default_rng(0).permutation(40), *range(40)]:
        frame = open_image(Path(f"{name}#{index}"))
        assert frame.time_s == pytest.approx(VARIABLE_TIMES_S[index])
        assert frame.read().rgb.mean() == pytest.approx(20 + 5 * index, abs=2)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_truncated_video_keeps_its_frames_and_fails_once(run_detect, name):
    options = {"movflags": "faststart"} if name == "a.mp4" else {}
    save_h264(name, make_numbered_frames(40), np.arange(40) / 10, **options)
    content = Path(name).read_bytes()
    Path(name).write_bytes(content[: len(content) // 2])
    result = run_detect(f"{name} --every 1f --gsd native", status=1)
    assert result.has_message(name, "truncated")
    statuses = [record["status"] for record in result.metadata_records if record["image"]]
    assert statuses[-1] == "failed" and 10 < statuses.count("ok") == len(statuses) - 1 < 25
