"""The collectives that combine."""

from collections.abc import Iterable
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


def _reduction(call: Call, kind: str, data: Any, op: str, out: Any, root: int = 0) -> None:
    name = _ops.name_of(op)
    has_result = call.core.rank == root if kind == "reduce" else (kind, call.core.rank) != ("exscan", 0)
    if name in _ops.LOCATING and getattr(getattr(data, "dtype", None), "names", None) is None:
        return _locate(call, kind, data, name, out, root, has_result)
    array = shaped(data)
    if is_scalar(data):
        array = array.astype(float) if name == "avg" and array.dtype.kind in "biu" else array
    if out is None and is_scalar(data):
        out = np.zeros_like(array)
        call.returns_like(out, data) if has_result else call.returns(None)
    else:
        call.returns(data if out is None else out)
    combine, is_numpys = _op(name, array)
    if kind == "reduce" and not has_result:
        call.add(kind, call.reads(array), None, combine, root)
    elif out is None or out is data:
        call.add(kind, None, call.writes(data), combine, root)
    else:
        call.add(kind, call.reads(array), _output(call, out, array, is_numpys), combine, root)


def _output(call: Call, out: Any, array: Any, is_numpys: bool) -> Any:
    """The library compares the types of an input and an output, but it sees NumPy's rare ones as bytes."""
    if is_numpys and shaped(out).dtype.newbyteorder("=") != array.dtype.newbyteorder("="):
        raise ValueError(f"the data is {array.dtype} and the output {shaped(out).dtype}; give both one dtype")
    return call.writes(out)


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
    _reduction(call, kind, pairs, name, None, root)
    if not has_result:
        call.returns(None)
    elif is_scalar(given[0]):
        call.result = lambda _: tuple(pairs[()]) if isinstance(given[0], np.generic) else pairs.item()
    else:
        call.returns((pairs["value"], pairs["index"]))


def allreduce(call: Call, /, data: Any, op: str = "sum", *, out: Any = None) -> None:
    """Combines every rank's data, and returns the result. An array gets it in place, unless there is an `out`."""
    _reduction(call, "allreduce", data, op, out)


def reduce(call: Call, /, data: Any, op: str = "sum", root: int = 0, *, out: Any = None) -> None:
    """An allreduce with the result on the root alone. Elsewhere an array is unchanged, and a number gives None."""
    _reduction(call, "reduce", data, op, out, root)


def scan(call: Call, /, data: Any, op: str = "sum", *, out: Any = None) -> None:
    """An allreduce over this rank and those below it."""
    _reduction(call, "scan", data, op, out)


def exscan(call: Call, /, data: Any, op: str = "sum", *, out: Any = None) -> None:
    """An allreduce over the ranks below. On rank 0 an array is unchanged, and a number gives None."""
    _reduction(call, "exscan", data, op, out)


def reduce_scatter(
    call: Call, /, data: Any, out: Any = None, op: str = "sum", *, counts: Iterable[int] | None = None
) -> None:
    """Combines every rank's data, and returns this rank's share of the result: an equal one, or `counts[rank]` rows."""
    array, core = shaped(data), call.core
    combine, is_numpys = _op(_ops.name_of(op), array)
    if counts is None:
        out = _arrays.like(array, _arrays.share(array.shape, core.size)) if out is None else out
        call.add("reduce_scatter", call.reads(array), _output(call, out, array, is_numpys), combine)
    else:
        parts = _arrays.cut(call.reads(array), _arrays.counted(counts, core.size))
        out = _arrays.like(array, parts[core.rank].shape) if out is None else out
        call.add("reduce_scatterv", parts, _output(call, out, array, is_numpys), combine)
    call.returns(out)
