"""From NumPy's element types to zcoll's notation."""

from typing import Any

import numpy as np

_PRIMITIVES = {f"{kind}{size}": f"{kind}{8 * size}" for kind in "iu" for size in (1, 2, 4, 8)}
_PRIMITIVES |= {"b1": "bool", "f2": "f16", "f4": "f32", "f8": "f64", "c8": "c32", "c16": "c64"}


def element_of(buffer: Any) -> str:
    """The notation for one element of a buffer. NumPy reads the format."""
    dtype = buffer.dtype if isinstance(buffer, np.ndarray) else np.asarray(memoryview(buffer)).dtype
    if dtype.hasobject:
        raise TypeError("an array of Python objects cannot be sent; convert it to a numeric dtype")
    return _notation(dtype)


def _notation(dtype: "np.dtype[Any]") -> str:
    if dtype.subdtype is not None:
        return f"contiguous({int(np.prod(dtype.shape))},{_notation(dtype.base)})"
    if dtype.names is not None and dtype.fields is not None:
        fields = [dtype.fields[name] for name in dtype.names]
        offsets, types = [field[1] for field in fields], ",".join(_notation(field[0]) for field in fields)
        return f"resized(0,{dtype.itemsize},struct({[1] * len(fields)},{offsets},[{types}]))"
    if dtype.isnative:
        return _PRIMITIVES.get(f"{dtype.kind}{dtype.itemsize}", f"contiguous({dtype.itemsize},byte)")
    # As plain bytes, they would pass for numbers of the other byte order on another rank.
    raise ValueError(f"{dtype} is not in this machine's byte order; convert it with astype")
