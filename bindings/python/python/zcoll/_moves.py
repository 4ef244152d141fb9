"""The steps of a bcast or a scatter that makes its own output."""

import ast
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from . import _arrays
from ._call import Call


def bcast_number(call: Call, number: Any, root: int) -> None:
    """Receives a number of the same type as this one."""
    room = np.zeros((), _arrays.shaped(number).dtype)
    call.adds.bcast(room, root)
    call.returns_like(room, number)


def scatter_to_new(call: Call, array: Any, root: int) -> None:
    """A scatter with no `out`. Only the root has an array."""
    out = room_like(call, array, None if array is None else _arrays.share(array.shape, call.core.size), root)
    call.adds.scatter(array, out, root)
    call.returns_like(out, np.float64())


def room_like(call: Call, array: Any, shape: Any, root: int) -> Any:
    """Collective. A new array with the root's dtype. The root gives one shape, or a list with one for each rank."""
    core, text, length = call.core, b"", np.zeros(1, np.int64)
    if core.rank == root:
        text = repr((dtype_to_descr(_arrays.numpy_dtype(array)), shape)).encode()
    length[0] = len(text)
    core.run(("bcast", None, length, None, root, None, None))
    room = bytearray(text or int(length[0]))
    core.run(("bcast", None, room, None, root, None, None))
    description, shape = ast.literal_eval(room.decode())
    return np.zeros(shape[core.rank] if isinstance(shape, list) else shape, descr_to_dtype(description))
