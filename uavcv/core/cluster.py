"""Remote calls on a Dask cluster whose workers share the client's file system.

The client handles ordering, manifests and logging. Large objects and open files, such as networks
and images, are never serialized: each worker builds and caches its own from a registered factory.
"""

import io
import os
import pickle
import secrets
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import cache
from typing import Any

import cloudpickle
import distributed

from uavcv import __version__
from uavcv.core.errors import UavcvError, describe_error
from uavcv.core.runtime import configure_malloc, configure_process

_CONNECT_TIMEOUT_S, _WORKER_TIMEOUT_S = 10, 30
_MAX_CACHED_INSTANCES = 12


class Cluster:
    def __init__(self, address: str) -> None:
        self.address = address
        self._factories = dict[int, tuple[str, bytes]]()
        try:
            self._client = distributed.Client(
                address, timeout=_CONNECT_TIMEOUT_S, set_as_default=False
            )
        except (OSError, ValueError) as error:
            raise UavcvError(
                f"--cluster {address}: no Dask scheduler answers: {describe_error(error)}"
            ) from error
        try:
            self._client.wait_for_workers(1, _WORKER_TIMEOUT_S)
        except TimeoutError as error:
            raise UavcvError(f"--cluster {address}: has no workers; start dask worker") from error
        self.thread_count: int = sum(self._client.nthreads().values())

    def register_factory(self, instance: object, factory: Callable[[], object]) -> None:
        self._factories[id(instance)] = secrets.token_hex(12), self._serialize(factory)
        weakref.finalize(instance, self._factories.pop, id(instance), None)

    def call(self, function: Callable[[], Any]) -> Any:
        """Call `function` on a worker. Dask retries on another worker if that one dies."""
        job = __version__, os.getcwd(), self._serialize(function)  # noqa: PTH109
        try:
            return self._client.submit(
                _run_job, *job, key=f"uavcv-{secrets.token_hex(12)}"
            ).result()
        except distributed.KilledWorker as error:
            raise UavcvError(
                f"--cluster {self.address}: workers keep dying, perhaps for lack of memory"
            ) from error
        except (CancelledError, distributed.comm.CommClosedError, ImportError) as error:
            raise ConnectionError(
                0, f"the cluster failed: {describe_error(error)}", self.address
            ) from error

    def _serialize(self, instance: object) -> bytes:
        factories = self._factories

        class Pickler(cloudpickle.Pickler):
            def reducer_override(self, value: object) -> Any:
                return (
                    (_get_instance, factories[id(value)])
                    if id(value) in factories
                    else super().reducer_override(value)
                )

        Pickler(content := io.BytesIO()).dump(instance)
        return content.getvalue()


def count_worker_threads() -> int:
    return distributed.get_worker().state.nthreads


# The code below runs on workers.

_instance_getters: OrderedDict[str, Callable[[], object]] = OrderedDict()
_condition, _active_directories = threading.Condition(), list[str]()


def _get_instance(key: str, factory: bytes) -> object:
    with _condition:
        if key not in _instance_getters:
            _instance_getters[key] = _memoize(lambda: pickle.loads(factory)())
        _instance_getters.move_to_end(key)
        while len(_instance_getters) > _MAX_CACHED_INSTANCES:
            _instance_getters.popitem(last=False)
        getter = _instance_getters[key]
    return getter()


def _memoize(factory: Callable[[], object]) -> Callable[[], object]:
    lock, cached_factory = threading.Lock(), cache(factory)

    def get_instance() -> object:
        with lock:
            return cached_factory()

    return get_instance


@contextmanager
def _use_working_directory(directory: str) -> Iterator[None]:
    """Change the process-wide working directory, after jobs that use another one finish."""
    with _condition:
        _condition.wait_for(lambda: set(_active_directories) <= {directory})
        try:
            os.chdir(directory)
        except OSError as error:
            raise UavcvError(
                f"{directory}: a worker cannot enter this directory; all must share the file system"
            ) from error
        _active_directories.append(directory)
    try:
        yield
    finally:
        with _condition:
            _active_directories.remove(directory)
            _condition.notify_all()


def _run_job(version: str, directory: str, function: bytes) -> Any:
    if version != __version__:
        raise UavcvError(f"a worker has uavcv {__version__}, not {version}; install the same")
    configure_process()
    configure_malloc()
    with _use_working_directory(directory):
        return pickle.loads(function)()
