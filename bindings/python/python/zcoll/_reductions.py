"""The choice of a reduction's op, and the reductions that take more than one step."""

from typing import Any

import numpy as np

from . import _arrays, _dtypes, _ops
from ._arrays import is_scalar, shaped
from ._call import Call
from ._zcoll import Op


def _op(name: str, array: Any) -> tuple[Op, bool]:
    if isinstance(array, np.ndarray):
        ours = _dtypes.native(array.dtype)
        return _ops.op_for(name, array.dtype if ours is None else ours)
    if name in _ops.LOCATING:
        raise ValueError(f"{name} takes NumPy's arrays; convert this one with numpy.asarray")
    is_bool = str(getattr(array, "dtype", "")).endswith("bool")
    return _ops.op_for(_ops.ON_BOOLS.get(name, name) if is_bool else name, None)


def _needs_pairs(name: str, data: Any) -> bool:
    return name in _ops.LOCATING and getattr(getattr(data, "dtype", None), "names", None) is None


def op_of(op: str, data: Any) -> tuple[Op, bool] | None:
    """The op, and whether NumPy runs it. It is None for data that `on_new_arrays` has to take."""
    name = _ops.name_of(op)
    return None if is_scalar(data) or _needs_pairs(name, data) else _op(name, shaped(data))


def check_output(out: Any, data: Any) -> None:
    """The library compares the types of an input and an output, but it sees NumPy's rare ones as bytes."""
    given, wanted = shaped(out).dtype, shaped(data).dtype
    if given.newbyteorder("=") != wanted.newbyteorder("="):
        raise ValueError(f"the data is {wanted} and the output {given}; give both one dtype")


def _add(call: Call, kind: str, array: Any, op: str, out: Any, root: int) -> None:
    getattr(call.adds, kind)(array, op, *[root] * (kind == "reduce"), out=out)


def on_new_arrays(call: Call, kind: str, data: Any, op: str, out: Any, root: int) -> None:
    """A reduction of a number, or of values that have yet to be paired with their indices."""
    name = _ops.name_of(op)
    has_result = call.core.rank == root if kind == "reduce" else (kind, call.core.rank) != ("exscan", 0)
    if _needs_pairs(name, data):
        return _locate(call, kind, data, name, out, root, has_result)
    array = shaped(data)
    array = array.astype(float if name == "avg" and array.dtype.kind in "biu" else array.dtype)
    if out is not None:
        return _add(call, kind, array, op, out, root)
    room = array if call.is_blocking else np.zeros_like(array)
    _add(call, kind, array, op, room, root)
    call.returns_like(room, data) if has_result else call.returns(None)


def _locate(call: Call, kind: str, data: Any, name: str, out: Any, root: int, has_result: bool) -> None:
    """minloc or maxloc on values and their indices, which are ranks unless a tuple gives them."""
    if out is not None or (isinstance(data, tuple) and len(data) != 2):
        raise ValueError(f"{name} takes values, or a tuple of values and indices, and returns a new tuple; give no out")
    given = data if isinstance(data, tuple) else (data, call.core.rank)
    for part in given:
        _arrays.refuse_on_gpu(part, name)
    values, indices = (np.asarray(shaped(part)) for part in given)
    pairs = np.zeros(values.shape, np.dtype([("value", values.dtype), ("index", indices.dtype)]).newbyteorder("="))
    call.before += [lambda: np.copyto(pairs["value"], values), lambda: np.copyto(pairs["index"], indices)]
    _add(call, kind, pairs, name, None, root)
    if not has_result:
        call.returns(None)
    elif is_scalar(given[0]):
        call.result = lambda _: tuple(pairs[()]) if isinstance(given[0], np.generic) else pairs.item()
    else:
        call.returns((pairs["value"], pairs["index"]))
