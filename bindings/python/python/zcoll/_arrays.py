"""Arrays of any library: making them, and cutting them into a part for each rank."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ._dtypes import DType, native
from ._zcoll import Memory

Shape: TypeAlias = int | Sequence[int]


def checked(shape: Shape, dtype: DTypeLike) -> tuple[tuple[int, ...], DType]:
    """A shape and a type for memory that other processes can reach."""
    element = np.dtype(dtype)
    if element.hasobject:
        raise TypeError("the shared heap cannot hold Python objects; choose a numeric dtype")
    lens = tuple(int(length) for length in np.atleast_1d(np.asarray(shape)))
    if any(length < 0 for length in lens):
        raise ValueError(f"the shape {shape} has a negative length")
    return lens, element


def empty(shape: Shape, dtype: DTypeLike = float) -> NDArray[Any]:
    """An array in the shared heap, which is zero-copy on every transport, as are its views."""
    lens, element = checked(shape, dtype)
    return np.ndarray(lens, element, buffer=memoryview(Memory(math.prod(lens) * element.itemsize)))


def is_scalar(data: object) -> bool:
    """A record is no scalar here, since it is a view of its array."""
    return isinstance(data, (np.generic, int, float, complex)) and not isinstance(data, np.void)


def _is_cupys(data: Any) -> bool:
    return hasattr(data, "__cuda_array_interface__") and hasattr(data, "__array_function__")


def refuse_on_gpu(data: Any, user: str) -> None:
    if getattr(data, "is_cuda", False) or _is_cupys(data):
        raise ValueError(f"{user} cannot take a buffer in a GPU's memory; copy the data to the host first")


def shaped(data: Any) -> Any:
    """The same memory as an array that has a shape and can be sliced: NumPy's, CuPy's, or a tensor."""
    if type(data) is np.ndarray:
        # It refuses an array of objects.
        native(data.dtype)
        return data
    if isinstance(data, (np.generic, int, float, complex)):
        array = np.asarray(data)
        if isinstance(data, int) and array.dtype.kind not in "bi":
            raise ValueError(f"{data} does not fit in 64 bits; use a call such as allreduce_object")
        return array
    if hasattr(data, "new_empty") or _is_cupys(data):
        return data
    if isinstance(data, np.ndarray):
        return np.asarray(data.data if isinstance(data, np.ma.MaskedArray) else data)
    try:
        return np.asarray(memoryview(data))
    except TypeError:
        if hasattr(data, "__dlpack__"):
            return _Tensor(data)
    raise TypeError(
        f"zcoll takes a number, a buffer or a DLPack array, not {type(data).__name__}; "
        "try numpy.asarray, or for any object a call such as bcast_object"
    )


def writable(data: Any) -> Any:
    """The same for an output."""
    if is_scalar(data):
        raise ValueError("a number cannot be written to; leave out `out`, and use what the call returns")
    return shaped(data)


def in_native_order(array: NDArray[Any]) -> NDArray[Any]:
    """Room for an array's elements in this machine's byte order."""
    return np.zeros(array.shape, native(array.dtype))


class _Tensor:
    """An array known only by DLPack. NumPy reads it only when its shape is needed, as it refuses some dtypes."""

    def __init__(self, data: Any) -> None:
        self._data = data.detach() if getattr(data, "requires_grad", False) else data
        self.__dlpack__ = self._data.__dlpack__

    @property
    def shape(self) -> tuple[int, ...]:
        return np.from_dlpack(self._data).shape

    def __getitem__(self, index: Any) -> Any:
        return np.from_dlpack(self._data)[index]

    def new_empty(self, shape: Sequence[int]) -> NDArray[Any]:
        return np.empty(shape, np.from_dlpack(self._data).dtype)


def like(array: Any, shape: Sequence[int]) -> Any:
    """A new array of the same library, dtype and device."""
    if isinstance(array, np.ndarray):
        return np.zeros(shape, array.dtype)
    return array.new_empty(shape) if hasattr(array, "new_empty") else np.empty_like(array, order="C", shape=shape)


def stack_of(array: Any, ranks: int) -> Any:
    """A new array with a row like this one for each rank."""
    return like(array, (ranks, *array.shape))


def numpy_dtype(array: Any) -> DType:
    """NumPy's name for the dtype of an array from any library and device."""
    if isinstance(dtype := getattr(array, "dtype", None), np.dtype):
        return dtype
    sample = like(array, (1,))
    return np.from_dlpack(sample.cpu() if hasattr(sample, "cpu") else sample).dtype


def elements(array: Any) -> int:
    return math.prod(array.shape)


def share(shape: Sequence[int], ranks: int) -> tuple[int, ...]:
    """One rank's part of an array. With a row for each rank, that is a row."""
    if not shape or shape[0] % ranks:
        raise ValueError(
            f"an array of shape {tuple(shape)} has no equal share for each of {ranks} ranks; give counts, to a v form"
        )
    return tuple(shape[1:]) if shape[0] == ranks else (shape[0] // ranks, *shape[1:])


def room_for_share(array: Any, ranks: int, count: int | None) -> Any:
    """A new array for so many of an array's rows, or with no count for an equal share."""
    return like(array, share(array.shape, ranks) if count is None else (count, *array.shape[1:]))


def rows(counts: Iterable[int], row: Sequence[int]) -> list[int]:
    """Counts of elements, as counts of rows of that shape."""
    whole = [divmod(int(count), max(math.prod(row), 1)) for count in counts]
    if any(rest for _, rest in whole):
        raise ValueError(f"another rank's data is no whole number of rows of shape {tuple(row)}; give the same shapes")
    return [count for count, _ in whole]
