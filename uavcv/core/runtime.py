"""Process-wide settings.

Only a process that uavcv owns, which is the command line or a worker, changes them permanently, by
calling `configure_process`. Library code uses the context managers, which restore them.
"""

import gc
import logging
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from typing import Any

_MAX_HUB_TIMEOUT_S = 600
_ENVIRONMENT_DEFAULTS = {
    # Each job has its own core, and idle BLAS threads would spin on it.
    "OPENBLAS_NUM_THREADS": "1",
    # With OpenMP's default spin count, two concurrent runs take three times as long.
    "GOMP_SPINCOUNT": "1500",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_VERBOSITY": "error",
}

_is_configured = False


def configure_process() -> None:
    """Tune this process for uavcv. Call it before NumPy or PyTorch is imported."""
    global _is_configured
    if _is_configured:
        return
    _is_configured = True
    for name, value in _ENVIRONMENT_DEFAULTS.items():
        os.environ.setdefault(name, value)
    # huggingface_hub's HTTP client raises OverflowError for a timeout of over 24 days.
    timeout_s = os.environ.get("HF_HUB_ETAG_TIMEOUT", "")
    if timeout_s.isdecimal() and int(timeout_s) > _MAX_HUB_TIMEOUT_S:
        os.environ["HF_HUB_ETAG_TIMEOUT"] = str(_MAX_HUB_TIMEOUT_S)
    gc.set_threshold(100_000)  # Records are many small dicts, none of them in a cycle.
    # Without a handler, libraries' log records go to stderr. Some contain a secret URL.
    logging.getLogger().addHandler(logging.NullHandler())
    warnings.filterwarnings("ignore", module=r"PIL\.")  # Vendors' EXIF is often malformed.


def is_process_configured() -> bool:
    return _is_configured


def configure_native_threads(thread_count: int) -> None:
    """After `configure_process`, size the pools of GDAL and OpenCV, if they have not started."""
    if _is_configured:
        os.environ["GDAL_NUM_THREADS"] = os.environ["OPENCV_FOR_THREADS_NUM"] = str(thread_count)


def configure_malloc() -> None:
    """After `configure_process`, make glibc retain freed memory, to avoid page faults."""
    if _is_configured and sys.platform == "linux":
        _set_malloc_options()


@cache
def _set_malloc_options() -> None:
    import ctypes
    import platform

    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        for setting in ((trim_threshold, 2**30), (mmap_max, 0), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(*setting)


def share_across_threads(
    override: Callable[[], Iterator[None]],
) -> Callable[[], AbstractContextManager[None]]:
    """As `contextmanager`, but of overlapping contexts the first enters and the last exits."""
    lock, stack, context_count = threading.Lock(), ExitStack(), 0

    @contextmanager
    def enter_shared() -> Iterator[None]:
        nonlocal context_count
        with lock:
            if not context_count:
                stack.enter_context(contextmanager(override)())
            context_count += 1
        try:
            yield
        finally:
            with lock:
                context_count -= 1
                if not context_count:
                    stack.close()

    return enter_shared


@share_across_threads
def limit_blas_threads() -> Iterator[None]:
    """Run NumPy's BLAS on one thread, for code in which each job has its own core."""
    with _get_blas_controller().limit(limits=1):
        yield


@cache
def _get_blas_controller() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@share_across_threads
def limit_opencv_threads() -> Iterator[None]:
    """Run OpenCV on one thread, for code in which each job has its own core."""
    import cv2

    thread_count = cv2.getNumThreads()
    cv2.setNumThreads(1)
    yield
    cv2.setNumThreads(thread_count)


@contextmanager
def ignore_warnings(category: type[Warning]) -> Iterator[None]:
    """Ignore `category`. Unlike `warnings.catch_warnings`, this is thread-safe."""
    filters: Any = warnings.filters
    filters.insert(0, entry := ("ignore", None, category, None, 0))
    try:
        yield
    finally:
        if entry in filters:
            filters.remove(entry)


@contextmanager
def ignore_log_warnings(logger_name: str) -> Iterator[None]:
    """Drop the records below ERROR of a logger that has its own handler."""
    level = (logger := logging.getLogger(logger_name)).level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


@contextmanager
def override_environment(variables: dict[str, str]) -> Iterator[None]:
    previous_values = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - previous_values.keys():
            del os.environ[name]
        os.environ.update(previous_values)
