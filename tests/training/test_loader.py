"""The training input pipeline, and its CUDA path where there is a device."""

import copy
import itertools
import os
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support.scenes import save_yolo
from uavcv.core.errors import UavcvError
from uavcv.labels.read import LabelReader
from uavcv.nn import architectures
from uavcv.nn.devices import choose_batch_size
from uavcv.training import transforms
from uavcv.training.config import TrainConfig
from uavcv.training.dataset import TrainDataset
from uavcv.training.loader import sample_in_processes
from uavcv.training.losses import Criterion
from uavcv.training.sampler import CropSampler
from uavcv.training.train_step import TrainStep

requires_fork = pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, requires_cuda])]


def build_sampler(has_masks=False, **settings):
    save_yolo(Path("d"), {"train": 4})
    dataset = LabelReader().read_dataset(Path("d"))
    examples = TrainDataset.load(dataset.samples, dataset.classes).items
    return CropSampler(
        examples, 96, TrainConfig(**{"batch": 4} | settings), "segment" if has_masks else "detect"
    )


@pytest.mark.parametrize("device", DEVICES)
def test_color_transforms_match_numpy(device):
    rng = np.random.default_rng(0)
    rgb = rng.integers(0, 256, (1, 32, 32, 3), np.uint8)
    regions = [[0, 0, 10, 20], [12, 3, 32, 30]]
    expected, parameters = rgb[0] / 255, []
    for x0, y0, x1, y1 in regions:
        transform = transforms.sample_photo_transform(rgb[0], 1, rng)
        matrix = transform.matrix @ transforms.sample_hue_matrix(1, rng)
        linear = expected[y0:y1, x0:x1] @ matrix.T + transform.offset
        expected[y0:y1, x0:x1] = linear.clip(0, 1) ** transform.gamma
        parameters.append(transform._replace(matrix=matrix).parameters)
    arrays = rgb, np.float32([regions]), np.float32([parameters])
    tensors = [torch.tensor(array, device=device) for array in arrays]
    actual = transforms.apply_color_transforms(*tensors, clip=True)
    assert actual[0].cpu().numpy() == pytest.approx(expected, abs=1e-4)


def test_regions_cover_exactly_the_image_pixels():
    batch = build_sampler(batch=16, zoom_min=0.3, zoom_max=0.6).sample_batch(0)
    assert batch.rgb.dtype == np.uint8
    for rgb, regions in zip(batch.rgb, batch.regions.astype(int), strict=True):
        is_covered = np.zeros(rgb.shape[:2], bool)
        for x0, y0, x1, y1 in regions:
            is_covered[y0:y1, x0:x1] = True
        assert (is_covered == (rgb != 114).any(axis=2)).all()


@requires_fork
def test_worker_processes_yield_batches_in_step_order():
    sampler = build_sampler(has_masks=True)
    with closing(sample_in_processes(sampler.sample_batch, 5, 3)) as batches:
        for step in range(5, 14):
            assert all(map(np.array_equal, next(batches), sampler.sample_batch(step), strict=True))


@requires_fork
@pytest.mark.parametrize("message", ["corrupt", "killed"])
def test_worker_failure_is_raised(message):
    batch = build_sampler().sample_batch(0)

    def sample_batch(step):
        if step < 4:
            return batch
        if message == "killed":
            os._exit(1)
        raise UavcvError("corrupt")

    with pytest.raises(UavcvError, match=message):
        list(itertools.islice(sample_in_processes(sample_batch, 0, 2), 9))


def test_batch_size_is_limited_by_memory_and_dataset_size():
    network = architectures.build_network("yolo11n", 1)
    cases = [(10_000, 80e9), (10_000, 12e9), (10_000, 2e9), (1_100, 80e9), (5, 80e9)]
    sizes = [choose_batch_size(network, 640, *case, minimum=8) for case in cases]
    assert sizes == [64, 16, 8, 32, 8]


@pytest.mark.gpu
@requires_cuda
@pytest.mark.parametrize(
    "name", ["yolo11n", "yolo26n", "yolo11n-seg", "drone-yolo-nano", "fruit-yolo12n", "crowns"]
)
def test_cuda_graph_gradients_match_eager(name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    sampler = build_sampler(has_masks=name.endswith("seg"))
    network = (
        architectures.build_network(name, 1).to("cuda", memory_format=torch.channels_last).train()
    )
    eager, graphed = (Criterion(copy.deepcopy(network), TrainConfig(), False) for _ in range(2))
    graphed.use_cuda_graph = True
    for step in range(3):
        rgb, _, _, *labels = (
            torch.tensor(array, device="cuda") for array in sampler.sample_batch(step)
        )
        rgb, gradients = rgb / 255 + 0.05 * torch.randn(rgb.shape, device="cuda"), []
        for criterion in (eager, graphed):
            criterion.zero_grad()
            criterion(rgb, *labels)[0].backward()
            trained = [item for item in criterion.parameters() if item.grad is not None]
            gradients.append(torch.cat([item.grad.flatten() for item in trained]))
        assert (gradients[0] - gradients[1]).norm() < 0.01 * gradients[0].norm()
    torch.testing.assert_close(graphed.state_dict(), eager.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.gpu
@requires_cuda
def test_loss_decreases_after_cuda_graph_capture(monkeypatch):
    monkeypatch.setenv("UAVCV_CUDA_GRAPHS", "1")
    sampler, network = build_sampler(batch=8), architectures.build_network("crowns", 1)
    with closing(TrainStep(network, sampler, torch.device("cuda"), 3, {})) as train_step:
        train_step.step_count = (
            200  # After the batch norm warm-up, so that the first step is captured.
        )
        losses = [train_step.step(0)["loss"] for _ in range(80)]
    assert np.mean(losses[-10:]) < 0.7 * np.mean(losses[:5])
