"""A call between its description and its run. The same description serves to block, to start and to repeat."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from ._arrays import is_scalar
from ._request import Request
from ._zcoll import Calls, Core, Op, tag_of

Received: TypeAlias = tuple[int, int, int]
Arguments: TypeAlias = tuple[str, Any, Any, Op | None, int, int | None, int | None]
Result: TypeAlias = Callable[[Received], Any]


class Status(NamedTuple):
    """Where a message came from, and its length."""

    source: int
    tag: int
    bytes: int


new_tuple = tuple.__new__


class Call:
    """What the library is to do, and the steps on either side of that."""

    __slots__ = ("after", "before", "core", "is_blocking", "parts", "result")
    result: Result

    def __init__(self, core: Core, is_blocking: bool) -> None:
        self.core, self.is_blocking = core, is_blocking
        self.before: list[Callable[[], object]] = []
        self.after: list[Callable[[], object]] = []
        self.parts: list[Arguments] = []

    @property
    def adds(self) -> Calls:
        """The communicator's calls, which are added to this one in place of being run."""
        return Calls(self.core, self)

    def keep(self, part: Arguments, value: Any, gives_status: bool) -> None:
        """Takes such a call."""
        self.parts.append(part)
        self.result = Status._make if gives_status else lambda _: value

    def add(self, kind: str, input: Any, output: Any, op: Op | None = None, root: int = 0) -> None:
        """A collective on arrays, or on lists of them."""
        self.parts.append((kind, input, output, op, self.core.rank_in(root, "root"), None, None))

    def message(self, kind: str, input: Any, dest: int, output: Any, source: int | None, tag: int | None) -> None:
        dest, source = self.core.rank_in(dest, "destination"), self.core.source_in(source)
        self.parts.append((kind, input, output, None, dest, source, tag_of(tag)))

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

    def request(self) -> Request:
        """A request for the call, which has yet to be started."""
        return Request(self.core, self)

    def begin(self) -> None:
        for step in self.before:
            step()

    def finish(self, received: Received) -> Any:
        for step in self.after:
            step()
        return self.result(received)

    def run(self) -> Any:
        self.begin()
        for part in self.parts:
            received = self.core.run(part)
        return self.finish(received)


Form: TypeAlias = Literal["blocking", "started", "persistent"] | Call


def in_steps(core: Core, form: Form, describe: Callable[..., None], args: tuple[Any, ...], /, **kwargs: Any) -> Any:
    """Makes the call that a function describes, and returns its result or its request. A `Call` has it added instead."""
    if isinstance(form, Call):
        return describe(form, *args, **kwargs)
    call = Call(core, form == "blocking")
    describe(call, *args, **kwargs)
    if call.is_blocking:
        return call.run()
    return call.request().start() if form == "started" else call.request()
