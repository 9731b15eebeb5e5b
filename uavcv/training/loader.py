"""Prefetch training batches, and transfer them to the training device."""

import itertools
import math
import mmap
import os
import signal
import sys
import warnings
from collections.abc import Callable, Generator
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray

from uavcv.core.errors import UavcvError
from uavcv.core.jobs import map_ordered
from uavcv.training.sampler import Batch

_MAX_PROCESS_COUNT = 16
# Sampling holds the GIL most of the time, so more threads would only use more memory.
_MAX_THREAD_COUNT = 4

BatchSampler = Callable[[int], Batch]
"""Returns the batch of a step."""


def load_batches(
    sample_batch: BatchSampler, first_step: int, device: torch.device, jobs: int
) -> Generator[list[torch.Tensor]]:
    """Yield the fields of each step's `Batch` as tensors on `device`."""
    if device.type == "cpu":
        for batch in map_ordered(sample_batch, itertools.count(first_step), 1):
            yield [torch.from_numpy(array) for array in batch]
    if sys.platform == "linux":
        # Threads would compete for the GIL with the thread that launches the kernels.
        batches = sample_in_processes(
            sample_batch, first_step, min(max(1, jobs - 1), _MAX_PROCESS_COUNT)
        )
    else:
        batches = map_ordered(
            sample_batch, itertools.count(first_step), min(jobs, _MAX_THREAD_COUNT)
        )
    copy_stream, compute_stream = torch.cuda.Stream(device), torch.cuda.current_stream(device)
    for batch in batches:
        with torch.cuda.stream(copy_stream):  # Overlaps with the previous step's backward pass.
            pinned = (torch.from_numpy(array).pin_memory() for array in batch)
            tensors = [tensor.to(device, non_blocking=True) for tensor in pinned]
        compute_stream.wait_stream(copy_stream)
        for tensor in tensors:
            tensor.record_stream(compute_stream)
        yield tensors


def sample_in_processes(
    sample_batch: BatchSampler, first_step: int, process_count: int
) -> Generator[Batch]:
    """Yield batches in step order from forked workers. Each is valid until the next is requested.

    Pixels are passed in anonymous shared memory. PyTorch's DataLoader uses /dev/shm, which in a
    container is by default smaller than one batch.
    """
    first_batch = sample_batch(first_step)
    workers: list[tuple[int, Connection, NDArray[Any]]] = []
    try:
        for index in range(process_count):
            shape, dtype = first_batch.rgb.shape, first_batch.rgb.dtype
            buffer = np.ndarray(shape, dtype, mmap.mmap(-1, math.prod(shape) * dtype.itemsize))
            connection, worker_connection = Pipe()
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                pid = os.fork()
            workers.append((pid, connection, buffer))
            if not pid:
                for _, inherited_connection, _ in workers:  # So that it gets EOF if we are killed.
                    inherited_connection.close()
                steps = range(first_step + 1 + index, sys.maxsize, process_count)
                _run_worker(sample_batch, steps, worker_connection, buffer)
            worker_connection.close()
        yield first_batch
        for _, connection, buffer in itertools.cycle(workers):
            if isinstance(message := connection.recv(), Exception):
                raise message
            yield Batch(buffer, *message)
            connection.send(None)  # The worker may overwrite its buffer.
    except (EOFError, ConnectionError) as error:
        raise UavcvError(
            "a data loader process was killed, probably for lack of memory;"
            " rerun with --resume and a lower --jobs"
        ) from error
    finally:
        for pid, connection, _ in workers:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            connection.close()


def _run_worker(
    sample_batch: BatchSampler, steps: range, connection: Connection, buffer: NDArray[Any]
) -> NoReturn:
    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        os.environ["GDAL_NUM_THREADS"] = "1"  # GDAL's thread pool does not survive a fork.
        for step in steps:
            batch = sample_batch(step)
            if step != steps.start:
                connection.recv()
            buffer[:] = batch.rgb
            connection.send(batch[1:])
    except Exception as error:
        connection.send(error)
        while True:  # Until EOF, so that the parent's pending acknowledgment does not fail.
            connection.recv()
    finally:
        os._exit(0)
