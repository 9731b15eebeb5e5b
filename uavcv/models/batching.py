"""Collect the windows that several threads submit, from any images, into batches for a GPU."""

import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from uavcv.models.decoding import CandidateFilter, Candidates, ScoreThresholds, add_polygons
from uavcv.models.engines import CUDA, OnnxRuntimeEngine, create_session, run_session
from uavcv.models.loading import DetectorModel

BATCH_SIZE = 8
_MAX_BATCH_PIXELS = BATCH_SIZE * 640**2
# cuDNN takes far longer to plan for a new input shape than to run it. Each of the first window
# shapes therefore has its own session, whose batches are padded to their full size. Other shapes
# run one window at a time. Padding windows to one size would change the detections.
_MAX_SESSION_COUNT = 4
_SELECT_NOTHING = ScoreThresholds(2, 2)


class _Request(NamedTuple):
    rgb: NDArray[Any]
    thresholds: ScoreThresholds
    future: Future[tuple[int, list[Any]]]
    """The window's index in its batch, and the outputs of that batch."""


class BatchEngine:
    def __init__(self, model: DetectorModel, force_float32: bool, provider: str = CUDA) -> None:
        from uavcv.models.batch_graph import BatchGraph  # Deferred: CPU inference needs no onnx.

        self._model, self._force_float32, self._provider = model, force_float32, provider
        self._graph = BatchGraph(model)
        self._get_session = cache(self._create_session)
        self._get_unbatched_engine = cache(
            lambda: OnnxRuntimeEngine(model.graph, provider, force_float32=force_float32)
        )
        self._queues: dict[tuple[Any, ...], deque[_Request]] = {}
        self._lock = threading.Lock()
        self._executor = ThreadPoolExecutor(1)

    def predict(
        self, rgb: NDArray[Any], thresholds: ScoreThresholds, filter_candidates: CandidateFilter
    ) -> Candidates:
        """Return the objects in a padded window: uint8, or float32 from 0 to 1. Thread-safe."""
        with self._lock:
            if len(self._queues) < _MAX_SESSION_COUNT:
                self._queues.setdefault((rgb.shape, rgb.dtype), deque())
        if (queue := self._queues.get((rgb.shape, rgb.dtype))) is None:
            return self._predict_unbatched(rgb, thresholds, filter_candidates)
        queue.append(request := _Request(rgb, thresholds, Future()))
        self._executor.submit(self._run_batch, queue)
        index, (window_indices, tables, *prototypes) = request.future.result()
        table = tables[window_indices == index].astype(np.float64)
        if not np.isfinite(table).all():
            raise ValueError("its output is not finite; pass --precision f32")
        candidates = Candidates(table[:, :4], table[:, 4], table[:, 5].astype(np.intp))
        if not prototypes:
            return filter_candidates(candidates)
        candidates = filter_candidates(
            candidates._replace(mask_weights=table[:, 6:].astype(np.float32))
        )
        return add_polygons(candidates, prototypes[0][index], len(request.rgb))

    def _predict_unbatched(
        self, rgb: NDArray[Any], thresholds: ScoreThresholds, filter_candidates: CandidateFilter
    ) -> Candidates:
        rgb = rgb * np.float32(1 / 255) if rgb.dtype == np.uint8 else rgb
        with self._lock:
            engine = self._get_unbatched_engine()
        with engine.run(rgb[None].repeat(self._model.input_shape[0] or 1, axis=0)) as outputs:
            return self._model.head.decode(
                outputs, (rgb.shape[1], rgb.shape[0]), thresholds, filter_candidates
            )

    def _create_session(self, shape: tuple[int, int, int], dtype: np.dtype[Any]) -> Any:
        graph = self._graph.build(shape, dtype, use_float16=not self._force_float32)
        return create_session(graph, self._provider, force_float32=self._force_float32)

    def _run_batch(self, queue: deque[_Request]) -> None:
        """Run the queued requests without waiting for more, which keeps streaming latency low."""
        if not queue:
            return
        rows, columns, _ = queue[0].rgb.shape
        max_count = min(BATCH_SIZE, max(1, _MAX_BATCH_PIXELS // (rows * columns)))
        count = self._graph.fixed_batch_size or max_count
        requests = [queue.popleft() for _ in range(min(count, len(queue)))]
        batch = requests + [requests[0]._replace(thresholds=_SELECT_NOTHING)] * (
            count - len(requests)
        )
        inputs = {f"window.{index}": request.rgb for index, request in enumerate(batch)}
        threshold_array = np.array([request.thresholds for request in batch], np.float32)[
            ..., None, None
        ]
        try:
            session = self._get_session((count, rows, columns), requests[0].rgb.dtype)
            outputs = run_session(session, inputs | {"thresholds": threshold_array})
        except Exception as error:  # Each caller raises it.
            for request in requests:
                request.future.set_exception(RuntimeError(str(error)))
        else:
            for index, request in enumerate(requests):
                request.future.set_result((index, outputs))
