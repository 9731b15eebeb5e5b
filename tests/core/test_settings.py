import pytest

from uavcv.core.errors import UsageError
from uavcv.core.settings import apply_overrides
from uavcv.nn.config import ModelConfig
from uavcv.training.config import TrainConfig


def test_overrides_are_parsed_by_field_type():
    overrides = {"lr": ".5", "nms_iou": "1", "imgsz": "64", "normalize": "off", "modality": "rgb"}
    expected = TrainConfig(lr=0.5, nms_iou=1.0, imgsz=64, normalize=False, modality="rgb")
    assert apply_overrides(TrainConfig(), overrides | {"seed": str(2**70)}).seed == 2**70
    assert repr(apply_overrides(TrainConfig(), overrides)) == repr(expected)


@pytest.mark.parametrize(
    ("config", "key", "text", "expected"),
    [
        (TrainConfig(), "mosaic", "2", "a number from 0 to 1, got 2.0"),
        (TrainConfig(), "threshold", "nan", "a number from 0 to 1, got nan"),
        (TrainConfig(), "epochs", "inf", "a non-negative number, got inf"),
        (TrainConfig(), "imgsz", "8", "a number from 32 to 4096, got 8"),
        (TrainConfig(), "batch", "1.5", "int, got '1.5'"),
        (TrainConfig(), "modality", "sonar", "rgb or thermal, got 'sonar'"),
        (ModelConfig(), "width", "100", "a multiple of 32 from 64 to 1024, got 100"),
    ],
)
def test_invalid_override_names_the_expected_value(config, key, text, expected):
    with pytest.raises(UsageError) as caught:
        apply_overrides(config, {key: text})
    assert str(caught.value) == f"--set {key}: expected {expected}"
