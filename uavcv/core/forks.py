"""Parallelism by `fork`, for pure-Python work that the GIL would serialize on threads.

It calls `os.fork` directly: `multiprocessing` needs as much code, adds 15 ms to a command, and
cannot start a child from a daemonic process such as a caller's pool worker.
"""

import os
import pickle
import signal
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NoReturn, Self

from uavcv.core.errors import UavcvError
from uavcv.core.inputs import registry
from uavcv.core.jobs import count_usable_cores, map_ordered
from uavcv.core.runtime import is_process_configured, limit_opencv_threads

# A fork takes several milliseconds, which this many records or images amortize.
_MIN_RECORD_COUNT, _MIN_IMAGE_COUNT = 10_000, 100
_CHUNK_RECORD_COUNT = 2500  # A chunk of box records fits in a pipe.
_PIPE_BYTES = 2**20
_MAX_WORKER_COUNT = 4
_MAX_PENDING_REQUESTS = 4


def map_forked[Job, Result](
    function: Callable[[Job], Result], jobs: Sequence[Job], fork: bool
) -> list[Result]:
    """Run the first job in this process and each other in a child, which returns only its result.

    Jobs run sequentially where forking is unsafe: with other threads running, or outside Linux.
    """
    if not (fork and _can_fork()):
        return list(map(function, jobs))
    with ExitStack() as stack:
        children = [stack.enter_context(_Child(map(function, [job]))) for job in jobs[1:]]
        return [*map(function, jobs[:1]), *(child.receive_result() for child in children)]


def map_images[Job, Result](
    function: Callable[[Job], Result], jobs: Sequence[Job], workers: int
) -> Iterator[Result]:
    """As `map_ordered`, but in children if there are many jobs, since small images hold the GIL.

    The side effects of `function` on memory may be lost.
    """
    if len(jobs) < _MIN_IMAGE_COUNT:
        yield from map_ordered(function, jobs, workers)
        return
    with limit_opencv_threads(), ExitStack() as stack:
        if not (workers > 1 and _can_fork_native_code()):
            yield from map_ordered(function, jobs, workers)
            return
        children = []
        for index in range(min(workers, len(jobs))):
            children.append(_Child(map(function, jobs[index::workers])))
            stack.callback(children[-1].join)
        yield from (children[index % workers].receive_result() for index in range(len(jobs)))


def imap_forked[Job, Result](
    function: Callable[[Job], Result],
    jobs: Iterable[Job],
    count_records: Callable[[Job], int],
    fork: bool = True,
) -> Iterator[Result]:
    """Lazily yield the results in order. Workers receive pickled chunks of a large input.

    A result waits until its chunk is full, so pass `fork=False` for a live source. The first
    records run in this process, so that workers inherit what they load. So does a job for which
    `count_records` is 0, and an incomplete chunk.
    """
    worker_count = min(count_usable_cores(), _MAX_WORKER_COUNT)
    idle, busy, chunk = list[_Worker](), deque[_Worker](), list[Job]()
    record_count = chunk_start = 0

    def receive_chunk() -> list[Result]:
        idle.append(busy.popleft())
        return idle[-1].receive_result()

    def flush_chunks() -> Iterator[Result]:
        while busy:
            yield from receive_chunk()
        yield from map(function, chunk)

    def run_chunk(chunk_jobs: list[Job]) -> list[Result]:
        return list(map(function, chunk_jobs))

    with ExitStack() as stack:
        for job in jobs:
            chunk.append(job)
            record_count += (count := count_records(job))
            if not (count and chunk_start >= _MIN_RECORD_COUNT and fork and _should_fork()):
                yield from flush_chunks()
            elif record_count - chunk_start >= _CHUNK_RECORD_COUNT:
                # A busy worker gets no request, since both pipes could fill and deadlock.
                results = receive_chunk() if len(busy) == worker_count else []
                busy.append(idle.pop() if idle else stack.enter_context(_Worker(run_chunk)))
                busy[-1].send_request(chunk)
                yield from results
            else:
                continue
            chunk, chunk_start = [], record_count
        yield from flush_chunks()


def pair_forked[Job, Request, Result](
    function: Callable[[Request], Result],
    jobs: Iterable[Job],
    create_request: Callable[[Job], Request],
    fork: bool,
) -> Iterator[tuple[Job, Result]]:
    """Yield each job with the result of its request, which must be small when pickled.

    One worker serves all requests in order, so `function` may keep state. It runs a few jobs ahead
    of the caller, so pass `fork=False` for a live source.
    """
    if not (fork and _can_fork_native_code()):
        yield from ((job, function(create_request(job))) for job in jobs)
        return
    with _Worker(function) as worker:
        pending = deque[Job]()
        for job in jobs:
            worker.send_request(create_request(job))
            pending.append(job)
            if len(pending) > _MAX_PENDING_REQUESTS:
                yield pending.popleft(), worker.receive_result()
        yield from ((job, worker.receive_result()) for job in pending)


def _can_fork_native_code() -> bool:
    """A child would wait forever on a native pool, such as GDAL's, that has already started."""
    return _should_fork() and len(os.listdir("/proc/self/task")) == 1  # noqa: PTH208


def _should_fork() -> bool:
    """Only a process that uavcv owns forks without being asked to."""
    return is_process_configured() and count_usable_cores() > 1 and _can_fork()


def _can_fork() -> bool:
    return sys.platform == "linux" and threading.active_count() == 1


class _Child:
    """A process that evaluates the lazy `results`, and sends each with its warnings and inputs."""

    def __init__(self, results: Iterator[Any]) -> None:
        read_fd, write_fd = _create_pipe()
        self._pid = os.fork()
        if not self._pid:
            os.close(read_fd)
            _run_child(results, write_fd)
        os.close(write_fd)
        self._pipe = os.fdopen(read_fd, "rb")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.kill(self._pid, signal.SIGKILL)
        self.join()

    def join(self) -> None:
        """Let the current job finish. Join later children first, since they share the pipe."""
        self._pipe.close()
        os.waitpid(self._pid, 0)

    def receive_result(self) -> Any:
        try:
            result, failure, messages, paths_by_file_id = pickle.load(self._pipe)
        except (EOFError, pickle.UnpicklingError) as error:
            raise UavcvError("a worker was killed, perhaps for lack of memory; try -j 1") from error
        for file_id, paths in paths_by_file_id.items():
            for path in paths:
                registry.add(file_id, path)
        for message in messages:
            warnings.warn(message, stacklevel=1)
        if failure:
            raise failure
        return result


class _Worker(_Child):
    """A child that calls `function` on each request. It is killed when its context exits."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        read_fd, write_fd = _create_pipe()

        def iter_requests() -> Iterator[Any]:
            os.close(write_fd)  # The child then exits if its parent is killed.
            with os.fdopen(read_fd, "rb") as pipe:
                while True:
                    yield pickle.load(pipe)

        super().__init__(map(function, iter_requests()))
        os.close(read_fd)
        self._requests = os.fdopen(write_fd, "wb")

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        with suppress(BrokenPipeError):
            self._requests.close()

    def send_request(self, request: Any) -> None:
        with suppress(BrokenPipeError):  # `receive_result` raises the reason why the child exited.
            pickle.dump(request, self._requests)
            self._requests.flush()


def _create_pipe() -> tuple[int, int]:
    import fcntl

    read_fd, write_fd = os.pipe()
    with suppress(OSError):  # A larger buffer lets the writer run ahead of the reader.
        fcntl.fcntl(write_fd, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    return read_fd, write_fd


def _run_child(results: Iterator[Any], write_fd: int) -> NoReturn:
    try:
        with os.fdopen(write_fd, "wb") as pipe, warnings.catch_warnings(record=True) as caught:

            def send_result(result: Any, failure: Exception | None) -> None:
                messages = [warning.message for warning in caught]
                pipe.write(pickle.dumps((result, failure, messages, registry.paths_by_file_id)))
                pipe.flush()
                caught.clear()
                registry.paths_by_file_id = {}

            registry.paths_by_file_id = {}
            try:
                for result in results:
                    send_result(result, None)
            except Exception as error:
                send_result(None, error)
    finally:
        os._exit(0)
