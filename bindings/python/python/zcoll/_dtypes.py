"""From NumPy's element types to zcoll's notation, and back."""

from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from ._zcoll import Element

DType: TypeAlias = "np.dtype[Any]"

_PRIMITIVES = {f"{kind}{size}": f"{kind}{8 * size}" for kind in "iu" for size in (1, 2, 4, 8)}
_PRIMITIVES |= {"b1": "bool", "f2": "f16", "f4": "f32", "f8": "f64", "c8": "c32", "c16": "c64"}
_CODES = {primitive: code for code, primitive in _PRIMITIVES.items()}


def of_primitive(primitive: str | None) -> DType:
    """What NumPy has no type for is bytes."""
    return np.dtype(_CODES.get(primitive or "", "u1"))


@lru_cache(1024)
def native(dtype: DType) -> "DType | None":
    """The same type in this machine's byte order, if it is in another."""
    if dtype.hasobject:
        raise TypeError("an array of Python objects has no bytes to send; use a call such as bcast_object")
    ours = dtype.newbyteorder("=")
    return None if ours == dtype else ours


@lru_cache(1024)
def element_of(dtype: DType) -> Element:
    """One element of a type in this machine's byte order."""
    return Element(_notation(dtype))


def element_of_buffer(buffer: Any) -> Element:
    """One element of a buffer. NumPy reads the format."""
    return element_of(np.asarray(memoryview(buffer)).dtype)


def data_bytes(dtype: DType) -> int:
    """The bytes of an element that travel, which leaves out a record's padding."""
    if dtype.subdtype is not None:
        return int(np.prod(dtype.shape)) * data_bytes(dtype.base)
    return dtype.itemsize if dtype.names is None else sum(data_bytes(dtype[name]) for name in dtype.names)


def _notation(dtype: DType) -> str:
    if dtype.subdtype is not None:
        return f"contiguous({int(np.prod(dtype.shape))},{_notation(dtype.base)})"
    if dtype.names is not None and dtype.fields is not None:
        fields = [dtype.fields[name] for name in dtype.names]
        offsets, types = [field[1] for field in fields], ",".join(_notation(field[0]) for field in fields)
        return f"resized(0,{dtype.itemsize},struct({[1] * len(fields)},{offsets},[{types}]))"
    return _PRIMITIVES.get(f"{dtype.kind}{dtype.itemsize}", f"contiguous({dtype.itemsize},byte)")
