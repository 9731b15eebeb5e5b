"""A disjoint-set (union-find) structure."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from uavcv.core.boxes import IndexArray


class DisjointSet:
    """A partition of the integers 0 to `count` - 1, initially merged by `pairs`."""

    def __init__(self, count: int, pairs: Iterable[Sequence[Any]] = ()) -> None:
        self._parents = list(range(count))
        for pair in pairs:
            self.union(pair[0], pair[1])

    def find(self, index: int) -> int:
        while (parent := self._parents[index]) != index:
            self._parents[index], index = self._parents[parent], parent
        return index

    def is_connected(self, a: int, b: int) -> bool:
        return self.find(a) == self.find(b)

    def union(self, a: int, b: int) -> bool:
        """Merge two elements' sets, and return whether they were distinct."""
        a, b = self.find(a), self.find(b)
        self._parents[a] = b
        return a != b

    @property
    def labels(self) -> IndexArray:
        """Each element's set label, numbered from 0."""
        return np.unique(list(map(self.find, range(len(self._parents)))), return_inverse=True)[1]
