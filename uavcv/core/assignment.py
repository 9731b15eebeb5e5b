"""Maximum-weight bipartite matching."""

import lap  # SciPy's solver takes longer to import than a short video takes to track.
import numpy as np

from uavcv.core.boxes import FloatArray, IndexArray


def match_optimally(weights: FloatArray) -> tuple[IndexArray, IndexArray]:
    """Return the rows and columns that maximize the sum of `weights`. A weight of 0 is no match.

    >>> rows, columns = match_optimally(np.array([[3.0, 2, 0], [2, 0, 0], [0, 0, 0]]))
    >>> rows.tolist(), columns.tolist()
    ([0, 1], [1, 0])
    """
    if not weights.any():
        return np.empty(0, np.intp), np.empty(0, np.intp)
    columns = lap.lapjv(-weights, extend_cost=True, return_cost=False)[0].astype(np.intp)
    rows = np.flatnonzero((columns >= 0) & (weights[np.arange(len(weights)), columns] > 0))
    return rows, columns[rows]
