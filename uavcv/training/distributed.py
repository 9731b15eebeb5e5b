"""Multi-device training with PyTorch's DistributedDataParallel.

This process is rank 0 and controls the run. A worker process is spawned for each other device, and
runs a step whenever rank 0 broadcasts the completed fraction.
"""

import multiprocessing
import os
import pickle
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from uavcv.core.errors import UavcvError, describe_error
from uavcv.core.output import create_temporary_directory
from uavcv.core.runtime import configure_process, override_environment
from uavcv.training.feature_cache import CachedTrainStep
from uavcv.training.sampler import CropSampler
from uavcv.training.train_step import TrainStep

StepFunction = Callable[[float], dict[str, float]]
_STOP_SIGNAL = -1.0
# Workers block while rank 0 validates.
_TIMEOUT = timedelta(hours=6)
# Listen on the loopback interface only. Workers inherit these.
_LOOPBACK_VARIABLES = dict.fromkeys(
    ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo0" if sys.platform == "darwin" else "lo"
)


@contextmanager
def start_process_group(
    network: Any,
    sampler: CropSampler,
    devices: list[torch.device],
    jobs: int,
    state: dict[str, Any],
) -> Iterator[tuple[TrainStep, StepFunction]]:
    """Yield the `TrainStep` of rank 0, and a function that runs one step on every rank."""
    jobs = max(1, jobs // len(devices))
    step_class = _get_step_class(network)
    if len(devices) == 1:
        with closing(step_class(network, sampler, devices[0], jobs, state)) as train_step:
            yield train_step, train_step.step
        return

    def run_step(completed_fraction: float) -> dict[str, float]:
        try:
            return train_step.step(_broadcast_progress(completed_fraction, devices[0]))
        except RuntimeError as error:
            raise UavcvError(
                f"a device stopped: {describe_error(error)}; continue with --resume"
            ) from error

    with create_temporary_directory() as directory, override_environment(_LOOPBACK_VARIABLES):
        # Pickled here, because PyTorch would otherwise put the weights in shared memory.
        pickled_inputs = pickle.dumps((network, sampler, state))
        store_uri = (directory / "store").as_uri()
        process_class = multiprocessing.get_context("spawn").Process
        workers = [
            process_class(
                target=_run_worker,
                args=(pickled_inputs, store_uri, devices, rank, jobs),
                daemon=True,
            )
            for rank in range(1, len(devices))
        ]
        try:
            for process in workers:
                process.start()
            _join_process_group(store_uri, devices, 0, jobs)
            with closing(step_class(network, sampler, devices[0], jobs, state)) as train_step:
                yield train_step, run_step
            _broadcast_progress(_STOP_SIGNAL, devices[0])
            distributed.destroy_process_group()
        finally:
            for process in workers:
                process.terminate()


def _get_step_class(network: Any) -> type[TrainStep]:
    return CachedTrainStep if hasattr(network, "extract_features") else TrainStep


def _join_process_group(store_uri: str, devices: list[torch.device], rank: int, jobs: int) -> None:
    torch.set_num_threads(jobs)
    if uses_cuda := devices[rank].type == "cuda":
        torch.cuda.set_device(devices[rank])
    distributed.init_process_group(
        "nccl" if uses_cuda else "gloo", store_uri, _TIMEOUT, world_size=len(devices), rank=rank
    )


def _broadcast_progress(completed_fraction: float, device: torch.device) -> float:
    """Return the `completed_fraction` of rank 0 on every rank."""
    message = torch.tensor([completed_fraction], dtype=torch.float64, device=device)
    distributed.broadcast(message, 0)
    return message.item()


def _run_worker(
    pickled_inputs: bytes, store_uri: str, devices: list[torch.device], rank: int, jobs: int
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    configure_process()
    warnings.simplefilter("ignore")
    network, sampler, state = pickle.loads(pickled_inputs)
    with suppress(RuntimeError, UavcvError):  # Rank 0 reports the failure.
        _join_process_group(store_uri, devices, rank, jobs)
        train_step = _get_step_class(network)(network, sampler, devices[rank], jobs, state)
        while (completed_fraction := _broadcast_progress(0, devices[rank])) != _STOP_SIGNAL:
            train_step.step(completed_fraction)
    os._exit(0)
