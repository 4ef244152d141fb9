"""Zero-copy collectives on any buffer or DLPack array. A strided view is its own datatype.

comm = zcoll.world()
comm.allreduce(grid[:, :, 0])
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ._zcoll import Comm, Error, Memory, Mismatch, RankLost, Timeout

__all__ = ["Comm", "Error", "Mismatch", "RankLost", "Timeout", "empty", "world"]

world = Comm.world


def empty(shape: int | Sequence[int], dtype: DTypeLike = float) -> NDArray[Any]:
    """An array in the shared heap, which is zero-copy on every transport, as are its views.

    A forked child does not have its memory, and must not touch it.
    """
    element = np.dtype(dtype)
    if element.hasobject:
        raise TypeError("the shared heap cannot hold Python objects; choose a numeric dtype")
    lens = [int(length) for length in np.atleast_1d(np.asarray(shape))]
    if any(length < 0 for length in lens):
        raise ValueError(f"the shape {shape} has a negative length")
    return np.ndarray(lens, element, buffer=memoryview(Memory(math.prod(lens) * element.itemsize)))
