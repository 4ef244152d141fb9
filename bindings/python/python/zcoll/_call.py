"""A call between its description and its run. The same description serves to block, to start and to repeat."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from . import _dtypes
from ._arrays import is_scalar, shaped
from ._zcoll import Core, Op

Received: TypeAlias = tuple[int, int, int]
Arguments: TypeAlias = tuple[str, Any, Any, Op | None, int, int | None, int | None]
Result: TypeAlias = Callable[[Received], Any]


class Status(NamedTuple):
    """Where a message came from, and its length."""

    source: int
    tag: int
    bytes: int


def rank_in(core: Core, rank: int, role: str) -> int:
    if not 0 <= operator.index(rank) < core.size:
        raise ValueError(f"the {role} is {rank}, and the ranks are 0 to {core.size - 1}")
    return rank


def source_in(core: Core, source: int | None) -> int | None:
    return None if source is None else rank_in(core, source, "source")


def tag_of(tag: int | None) -> int | None:
    if tag is not None and not 0 <= operator.index(tag) < 1 << 32:
        raise ValueError(f"the tag is {tag}; give one from 0 to 2**32 - 1, or None to receive any")
    return tag


class Call:
    """What the library is to do, and the steps on either side of that."""

    __slots__ = ("after", "before", "core", "is_blocking", "parts", "result")
    result: Result

    def __init__(self, core: Core, is_blocking: bool) -> None:
        self.core, self.is_blocking = core, is_blocking
        self.before: list[Callable[[], object]] = []
        self.after: list[Callable[[], object]] = []
        self.parts: list[Arguments] = []

    def add(self, kind: str, input: Any, output: Any, op: Op | None = None, root: int = 0) -> None:
        """A collective on what `reads` and `writes` have returned."""
        self.parts.append((kind, input, output, op, rank_in(self.core, root, "root"), None, None))

    def message(self, kind: str, input: Any, dest: int, output: Any, source: int | None, tag: int | None) -> None:
        source = source_in(self.core, source)
        self.parts.append((kind, input, output, None, rank_in(self.core, dest, "destination"), source, tag_of(tag)))

    def reads(self, data: Any) -> Any:
        """An input, in this machine's byte order."""
        return self._staged(shaped(data), False)

    def writes(self, data: Any) -> Any:
        """An output, in this machine's byte order."""
        if is_scalar(data):
            raise ValueError("a number cannot be written to; leave out `out`, and use what the call returns")
        return self._staged(shaped(data), True)

    def _staged(self, array: Any, is_written: bool) -> Any:
        if type(array) is not np.ndarray:
            return array
        ours = _dtypes.native(array.dtype)
        if ours is None:
            return array
        if is_written and not array.flags.writeable:
            raise ValueError("the array is read-only, and this call writes to it; give a copy")
        # A record is copied field by field, which leaves whatever lies between its fields.
        copy = np.zeros(array.shape, ours)
        self.before.append(lambda: np.copyto(copy, array))
        if is_written:
            self.after.append(lambda: np.copyto(array, copy))
        return copy

    def returns(self, value: Any) -> None:
        self.result = lambda _: value

    def returns_like(self, array: Any, model: Any) -> None:
        """An array that the call made, which is a number if it has no axes and the model is one."""
        if not is_scalar(model) or array.shape:
            self.returns(array)
        elif isinstance(model, np.generic):
            self.result = lambda _: array[()]
        else:
            self.result = lambda _: array.item()

    def finish(self, received: Received) -> Any:
        for step in self.after:
            step()
        return self.result(received)

    def run(self) -> Any:
        for step in self.before:
            step()
        for part in self.parts:
            received = self.core.run(part)
        return self.finish(received)
