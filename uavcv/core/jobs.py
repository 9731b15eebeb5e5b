"""Parallel execution: on threads with `map_ordered`, and on a cluster with `call_on_worker`."""

import logging
import os
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any

from uavcv.core.errors import require_extra
from uavcv.core.runtime import configure_native_threads

if TYPE_CHECKING:
    from uavcv.core.cluster import Cluster

type ProgressCallback = Callable[[str, float, float], None]
"""Receives the name of the current file or stage, the completed count and the total count."""

# OpenCV, rasterio and threadpoolctl set these as they load, which may be on any thread.
VARIABLES_SET_ON_IMPORT = (
    "LD_LIBRARY_PATH",
    "QT_QPA_PLATFORM_PLUGIN_PATH",
    "QT_QPA_FONTDIR",
    "GDAL_CURL_CA_BUNDLE",
    "PROJ_CURL_CA_BUNDLE",
    "KMP_DUPLICATE_LIB_OK",
)
# Small jobs are sent to a cluster in chunks, since each call costs several milliseconds.
_CLUSTER_CHUNK_SIZE = 16

_cluster: Cluster | None = None
"""Set only by the command line. New threads would not inherit a `ContextVar`."""


def count_usable_cores() -> int:
    """Count the cores in this process's affinity mask."""
    return os.process_cpu_count() or 1


def configure_threads(requested_jobs: int | None) -> int:
    """Return the job count and, in a process that uavcv owns, apply it to GDAL and OpenCV."""
    configure_native_threads(jobs := requested_jobs or count_usable_cores())
    return jobs


class _WorkerThreadCount(int):
    """A job count that unpickles on a worker as that worker's thread count."""

    def __reduce__(self) -> Any:
        from uavcv.core.cluster import count_worker_threads

        return count_worker_threads, ()


def configure_executor(address: str | None, requested_jobs: int | None) -> int:
    """Connect to the Dask scheduler at `address`, if given, and return the job count to use."""
    global _cluster
    jobs = configure_threads(requested_jobs)
    if not address:
        return jobs
    require_extra("cluster", ("distributed",), "--cluster")
    from uavcv.core.cluster import Cluster

    logging.disable(logging.CRITICAL)  # Dask would log the exceptions that it raises.
    _cluster = Cluster(address)
    return _WorkerThreadCount(2 * _cluster.thread_count)


def is_distributed() -> bool:
    """Return whether a cluster is connected, so that this process can skip loading models."""
    return _cluster is not None


def call_on_worker[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Call `function` on a cluster worker, or locally if there is no cluster."""
    return _cluster.call(lambda: function(*arguments)) if _cluster else function(*arguments)


def register_worker_factory[Result](
    instance: Result, factory: Callable[..., Result], *arguments: Any
) -> Result:
    """Return `instance`, which workers will rebuild with `factory(*arguments)`, not unpickle."""
    if _cluster:
        _cluster.register_factory(instance, lambda: factory(*arguments))
    return instance


def split_into_chunks[Job](jobs: Sequence[Job]) -> Iterator[Sequence[Job]]:
    """Split small jobs into chunks that amortize the cost of `call_on_worker`."""
    chunk_size = _CLUSTER_CHUNK_SIZE if _cluster else 1
    return (jobs[start : start + chunk_size] for start in range(0, len(jobs), chunk_size))


@cache
def _reserve_environment() -> None:
    """Define variables early: adding one reallocates `environ`, which crashes its readers."""
    for name in VARIABLES_SET_ON_IMPORT:
        os.putenv(name, os.environ.get(name, ""))


def map_ordered[Job, Result](
    function: Callable[[Job], Result], jobs: Iterable[Job], workers: int
) -> Iterator[Result]:
    """Run jobs on threads and yield their results in order, each as soon as it is ready.

    A separate thread reads `jobs` into a bounded queue, so a blocking source (paths on a pipe)
    never delays a result, and an infinite one uses constant memory.
    """
    _reserve_environment()
    pending: queue.Queue[Future[Result] | None] = queue.Queue(4 * workers)
    pool = ThreadPoolExecutor(workers)

    def submit_jobs() -> None:
        try:
            for job in jobs:
                pending.put(pool.submit(function, job))
        except BaseException as error:  # Re-raised in the consumer, after earlier results.
            failure: Future[Result] = Future()
            failure.set_exception(error)
            pending.put(failure)
        else:
            pending.put(None)

    threading.Thread(target=submit_jobs, daemon=True).start()
    try:
        while (future := pending.get()) is not None:
            yield future.result()
    finally:
        pool.shutdown(cancel_futures=True)
        while not pending.empty():  # Unblocks the producer, which exits on its next submit.
            pending.get()


def poll_sources[Job](sources: Sequence[Iterable[Job]], timeout_s: float) -> Iterator[list[Job]]:
    """Yield the jobs available from blocking `sources`, or an empty list after `timeout_s`."""
    event_queue: queue.Queue[tuple[list[Job], BaseException | None]] = queue.Queue(1000)

    def read_source(source: Iterable[Job]) -> None:
        try:
            for job in source:
                event_queue.put(([job], None))
            event_queue.put(([], None))
        except BaseException as error:
            event_queue.put(([], error))

    for source in sources:
        threading.Thread(target=read_source, args=[source], daemon=True).start()
    active_count = len(sources)
    while active_count:
        events = []
        with suppress(queue.Empty):
            events = [event_queue.get(timeout=timeout_s)]
            events += [event_queue.get() for _ in range(event_queue.qsize())]
        yield [job for jobs, _ in events for job in jobs]
        for error in (error for jobs, error in events if not jobs):
            active_count -= 1
            if error:
                raise error
