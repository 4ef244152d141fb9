"""An array on each rank that the other ranks can read and write."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from . import _arrays, _dtypes, _objects, _ops
from ._zcoll import Core, Element, Mismatch, Op, Region

_Place = tuple[int, int, Element, list[int], list[int]]


class Window:
    """An array on each rank, which the others reach with no call by its owner. `Comm.window` makes one.

    A target is a rank and an index into that rank's array, of integers and slices: `numpy.s_[2, ::3]`.
    A get has its data when it returns. Others see a put after a `flush`, a `fence` or the end of a `lock`.
    """

    array: NDArray[Any]
    """This rank's array. Touch it only while no other rank writes it, as between two fences."""

    def __init__(self, core: Core, shape: _arrays.Shape, dtype: DTypeLike) -> None:
        lens, element = _arrays.checked(shape, dtype)
        if _dtypes.native(element) is not None:
            raise ValueError(f"a window is in this machine's byte order; give {element.newbyteorder('=')}")
        every = _objects.move(core, "allgatherv", [(lens, element)], core.size)
        if any(theirs != element for _, theirs in every):
            raise Mismatch(f"the ranks gave a window the dtypes {[str(theirs) for _, theirs in every]}; give one")
        self._core, self._shapes = core, [theirs for theirs, _ in every]
        self._region = Region(core, math.prod(lens) * element.itemsize)
        self.array = np.ndarray(lens, element, buffer=memoryview(self._region))

    def _place(self, rank: int, index: Any) -> _Place:
        shape = self._shapes[self._core.rank_in(rank, "target")]
        picks = list(index) if isinstance(index, tuple) else [index]
        if not all(pick is ... or isinstance(pick, (slice, int, np.integer)) for pick in picks):
            raise TypeError(f"a window takes an index of integers and slices, not {index!r}")
        at = next((at for at, pick in enumerate(picks) if pick is ...), len(picks))
        picks[at : at + 1] = [slice(None)] * (len(shape) - len(picks) + (at < len(picks)))
        offset, lens, strides = 0, [], []
        try:
            for axis, (length, pick) in enumerate(zip(shape, picks, strict=True)):
                stride, picked = math.prod(shape[axis + 1 :]) * self.array.itemsize, range(length)[pick]
                if isinstance(picked, range):
                    lens.append(len(picked))
                    strides.append(stride * picked.step if len(picked) > 1 else stride)
                    picked = picked.start if picked else 0
                offset += stride * picked
        except (IndexError, TypeError, ValueError):
            raise IndexError(f"{index!r} is no index into rank {rank}'s array, of shape {shape}") from None
        return rank, offset, _dtypes.element_of(self.array.dtype), lens, strides

    def _input(self, data: Any, place: _Place) -> NDArray[Any]:
        """As an assignment would broadcast and convert it."""
        if type(data) is np.ndarray and (data.dtype, list(data.shape)) == (self.array.dtype, place[3]):
            return data
        _arrays.refuse_on_gpu(data, "a window")
        copy = np.zeros(place[3], self.array.dtype)
        np.copyto(copy, data)
        return copy

    def _op(self, op: str) -> Op:
        if op in ("replace", "no_op"):
            return Op(op)
        combine, is_numpys = _ops.op_for(_ops.name_of(op), self.array.dtype)
        if is_numpys:
            raise ValueError(f"a window has no {op} on {self.array.dtype}; get and put the values under a lock")
        return combine

    def _fetch(self, place: _Place, input: Any, out: Any, op: Op | None) -> Any:
        room = np.zeros(place[3], self.array.dtype) if out is None else out
        self._region.access(place, input, _arrays.writable(room), op)
        return room[()] if out is None and not room.shape else room

    def put(self, data: Any, rank: int, index: Any = ...) -> None:
        """Does `array[index] = data` on that rank."""
        place = self._place(rank, index)
        self._region.access(place, self._input(data, place), None, None)

    def get(self, rank: int, index: Any = ..., *, out: Any = None) -> Any:
        """Returns that rank's `array[index]`, as a copy or in `out`."""
        return self._fetch(self._place(rank, index), None, out, None)

    def accumulate(self, data: Any, rank: int, index: Any = ..., op: str = "sum") -> None:
        """Combines the data into that rank's `array[index]`, each element atomically. `replace` is an op here too."""
        place = self._place(rank, index)
        self._region.access(place, self._input(data, place), None, self._op(op))

    def fetch_and_op(self, data: Any, rank: int, index: Any = ..., op: str = "sum", *, out: Any = None) -> Any:
        """An accumulate that returns what was there. With `no_op` it only reads."""
        place = self._place(rank, index)
        return self._fetch(place, self._input(data, place), out, self._op(op))

    def compare_and_swap(self, expected: Any, new: Any, rank: int, index: Any = 0) -> Any:
        """Stores `new` in one element if that holds `expected`, and returns what it held."""
        place = self._place(rank, index)
        if math.prod(place[3]) != 1:
            raise ValueError(f"the index {index!r} picks {math.prod(place[3])} elements; pick one")
        before, after = (self._input(value, place).tobytes() for value in (expected, new))
        old = self._region.compare_and_swap(rank, place[1], before, after)
        return np.frombuffer(old, self.array.dtype)[0]

    def flush(self, rank: int | None = None) -> None:
        """Returns when this rank's accesses to that rank, or to all, have taken effect."""
        self._region.flush(None if rank is None else self._core.rank_in(rank, "target"))

    def fence(self) -> None:
        """Collective. Every access that any rank made before it has taken effect when it returns."""
        self._region.fence()

    @contextmanager
    def lock(self, rank: int, *, shared: bool = False) -> Iterator[None]:
        """Holds that rank's array for a `with` block, alone or with other sharers."""
        self._region.lock(self._core.rank_in(rank, "target"), shared)
        try:
            yield
        finally:
            self._region.unlock(rank)
