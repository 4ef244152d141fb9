"""The collectives that move equal shares."""

import ast
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from . import _arrays
from ._arrays import is_scalar, like, shaped
from ._call import Call, rank_in


def barrier(call: Call, /) -> None:
    """Returns when every rank has called it."""
    call.add("barrier", None, None)
    call.returns(None)


def bcast(call: Call, /, data: Any, root: int = 0) -> None:
    """Copies the root's array into every other rank's, and returns it. For a number, each rank gives one of its type."""
    if call.core.rank == root:
        call.add("bcast", call.reads(data), None, root=root)
        call.returns(data)
    elif is_scalar(data):
        room = np.zeros_like(shaped(data))
        call.add("bcast", None, room, root=root)
        call.returns_like(room, data)
    else:
        call.add("bcast", None, call.writes(data), root=root)
        call.returns(data)


def gather(call: Call, /, data: Any, out: Any = None, root: int = 0) -> None:
    """Returns every rank's data on the root, along a new first axis or in `out`. The others get None."""
    array = shaped(data)
    if call.core.rank != root:
        out = None
    elif out is None:
        out = like(array, (call.core.size, *array.shape))
    call.add("gather", call.reads(array), None if out is None else call.writes(out), root=root)
    call.returns(out)


def allgather(call: Call, /, data: Any, out: Any = None) -> None:
    """Returns every rank's data, along a new first axis or in `out`."""
    array = shaped(data)
    out = like(array, (call.core.size, *array.shape)) if out is None else out
    call.add("allgather", call.reads(array), call.writes(out))
    call.returns(out)


def is_scattering(call: Call, data: Any, root: int) -> bool:
    """Whether this rank is the root, which has to have data."""
    if call.core.rank == rank_in(call.core, root, "root") and data is None:
        raise ValueError("the root has nothing to scatter; only the other ranks may give None")
    return call.core.rank == root


def scatter(call: Call, /, data: Any, out: Any = None, root: int = 0) -> None:
    """Returns an equal share of the root's data. Every rank gives `out`, or none does."""
    array = shaped(data) if is_scattering(call, data, root) else None
    if out is None:
        out = room_like(call, array, None if array is None else _arrays.share(array.shape, call.core.size), root)
        call.returns_like(out, np.float64())
    else:
        call.returns(out)
    call.add("scatter", None if array is None else call.reads(array), call.writes(out), root=root)


def alltoall(call: Call, /, data: Any, out: Any = None) -> None:
    """Sends an equal share of the data to each rank, and returns what they send, in the same shape or in `out`."""
    array = shaped(data)
    out = like(array, array.shape) if out is None else out
    call.add("alltoall", call.reads(array), call.writes(out))
    call.returns(out)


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
