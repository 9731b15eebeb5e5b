"""Evaluation of a network on labeled images, with the inference pipeline of `detect`."""

from pathlib import Path

from uavcv.core.errors import UavcvError
from uavcv.core.jobs import map_ordered
from uavcv.core.model_card import ModelCard
from uavcv.detect.detector import Detector, Predictor, Settings
from uavcv.detect.preprocess import open_inference_image
from uavcv.imagery.normalization import list_data_windows
from uavcv.labels.dataset import Sample
from uavcv.metrics.detection import DetectionEvaluation

_SCORE_THRESHOLD = 0.01
_EVALUATION_TASKS = {"segment": "masks", "obb": "oriented"}


def check_images_readable(
    card: ModelCard, samples: list[Sample], bands: tuple[int, ...] | None, jobs: int
) -> None:
    """Decode each validation image, so that a corrupt file fails before training starts."""

    def read_image(sample: Sample) -> None:
        with open_inference_image(card, Path(str(sample.image)), bands, 1) as image:
            for window in list_data_windows(image):
                image.read(window)

    list(map_ordered(read_image, samples, jobs))


def validate_detector(
    network: Predictor,
    samples: list[Sample],
    iou: float = 0.5,
    bands: tuple[int, ...] | None = None,
    jobs: int = 1,
) -> DetectionEvaluation:
    detector = Detector(network, Settings(conf=_SCORE_THRESHOLD, bands=bands), jobs)
    pairs = []
    for prediction, ground_truth in zip(
        detector.run(str(sample.image) for sample in samples), samples, strict=True
    ):
        if prediction.error:
            raise UavcvError(prediction.error)
        pairs.append((prediction.objects, ground_truth.objects))
    card = network.card
    return DetectionEvaluation.from_pairs(
        pairs,
        list(card.classes),
        iou,
        card.threshold,
        task=_EVALUATION_TASKS.get(card.task, "boxes"),
    )
