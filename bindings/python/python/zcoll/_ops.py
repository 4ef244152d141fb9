"""Which op gives NumPy's answer on a dtype. The library's own run without the GIL, and NumPy runs the rare rest."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._dtypes import DType
from ._zcoll import Op

_UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "land": np.logical_and,
    "lor": np.logical_or,
    "lxor": np.logical_xor,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}
LOCATING = ("minloc", "maxloc")
_NAMES = (*_UFUNCS, "avg", *LOCATING)
_ALIASES = {"product": "prod", "mean": "avg"}
ON_BOOLS = {"sum": "lor", "prod": "land", "min": "land", "max": "lor", "band": "land", "bor": "lor", "bxor": "lxor"}
_BITWISE, _LOGICAL = ("band", "bor", "bxor"), ("land", "lor", "lxor")


@lru_cache(64)
def name_of(op: str) -> str:
    name = op.lower() if isinstance(op, str) else ""
    name = _ALIASES.get(name, name)
    if name not in _NAMES:
        raise ValueError(f"there is no op {op!r}; give one of these names: {', '.join(_NAMES)}")
    return name


@lru_cache(1024)
def op_for(name: str, dtype: "DType | None") -> tuple[Op, bool]:
    """The op, and whether NumPy runs it. The dtype is None for another library's array."""
    if dtype is not None and name in LOCATING:
        packed = np.dtype([(field, dtype[field]) for field in dtype.names or ()])
        return _through_numpy(packed, _locate(name, packed)), True
    if dtype is None or dtype.names or _is_built_in(name, dtype):
        return Op(name), False
    if dtype.kind == "b" and name != "avg":
        return Op(ON_BOOLS.get(name, name)), False
    if name == "avg":
        raise ValueError(f"an array of {dtype} cannot hold a mean; convert it with astype(float)")
    if _is_defined(name, dtype):
        return _through_numpy(dtype, lambda left, right: _UFUNCS[name](left, right).astype(dtype)), True
    if name in _BITWISE and dtype.kind not in "fc":
        return Op(name), False
    raise ValueError(f"NumPy has no {_UFUNCS[name].__name__} that gives {dtype}; choose another op, or use astype")


def _is_built_in(name: str, dtype: DType) -> bool:
    if dtype.kind in "iu":
        return name != "avg"
    if dtype.char in "efd":
        return name in ("sum", "prod", "avg", "min", "max")
    return dtype.char in "FD" and name in ("sum", "prod", "avg")


def _is_defined(name: str, dtype: DType) -> bool:
    none = np.empty(0, dtype)
    try:
        return _UFUNCS[name](none, none).dtype == dtype or (name in _LOGICAL and dtype.kind in "fcm")
    except TypeError:
        return False


def _locate(name: str, dtype: DType) -> Callable[[NDArray[Any], NDArray[Any]], NDArray[Any]]:
    if dtype.names is None or len(dtype.names) != 2 or any(dtype[field].kind not in "biufmM" for field in (0, 1)):
        raise ValueError(f"{name} needs a real value and an index, and got {dtype}; give a tuple of the two")
    (value, index), beats = dtype.names, np.less if name == "minloc" else np.greater

    def combine(left: NDArray[Any], right: NDArray[Any]) -> NDArray[Any]:
        # As in argmin, a NaN wins, and of equals the lowest index.
        ours, theirs = left[value], right[value]
        wins = beats(ours, theirs) | (np.isnan(ours) & ~np.isnan(theirs))
        loses = beats(theirs, ours) | (np.isnan(theirs) & ~np.isnan(ours))
        return np.where(wins | (~loses & (left[index] <= right[index])), left, right).astype(dtype, copy=False)

    return combine


def _through_numpy(dtype: DType, combine: Callable[[NDArray[Any], NDArray[Any]], NDArray[Any]]) -> Op:
    def on_bytes(left: bytes, right: bytes) -> bytes:
        with np.errstate(all="ignore"):
            return combine(np.frombuffer(left, dtype), np.frombuffer(right, dtype)).tobytes()

    return Op.on_bytes(dtype.itemsize, on_bytes)
