"""The communicator."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, Concatenate, ParamSpec, TypeVar, overload

from numpy.typing import DTypeLike

from . import _messages, _objects, _uneven
from ._arrays import Shape
from ._call import Call, Status, in_steps
from ._request import Request
from ._window import Window
from ._zcoll import Calls, Core, tag_of

P = ParamSpec("P")
T = TypeVar("T")


def _later_forms(
    method: Callable[Concatenate[Calls, P], Any],
) -> tuple[Callable[Concatenate["Comm", P], Request], Callable[Concatenate["Comm", P], Request]]:
    """A call's non-blocking and persistent methods, which `help` shows with the arguments of the blocking one."""

    @functools.wraps(method)
    def started(comm: "Comm", /, *args: P.args, **kwargs: P.kwargs) -> Any:
        return method(comm._started, *args, **kwargs)

    @functools.wraps(method)
    def persistent(comm: "Comm", /, *args: P.args, **kwargs: P.kwargs) -> Any:
        return method(comm._persistent, *args, **kwargs)

    started.__doc__ = "Starts the call of this name without the `i`, and returns its `Request`."
    persistent.__doc__ = "Returns a `Request` for the call of this name without `_init`, to be started many times."
    return started, persistent


def _forms(
    describe: Callable[Concatenate[Call, P], None],
) -> tuple[
    Callable[Concatenate["Comm", P], Any],
    Callable[Concatenate["Comm", P], Request],
    Callable[Concatenate["Comm", P], Request],
]:
    """All three methods for a call that a function describes."""

    @functools.wraps(describe)
    def method(calls: Calls, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        return in_steps(calls._core, calls._form, describe, args, **kwargs)

    return method, *_later_forms(method)


class Comm(Calls):
    """A group of ranks. A call takes a number, or any buffer or DLPack array, and a strided view is its own datatype.

    Every call on arrays has three forms: `allreduce` waits, `iallreduce` returns a running `Request`,
    and `allreduce_init` returns one that can be started again and again.
    """

    rank: int
    """This process's rank, from 0."""
    size: int
    """The number of ranks."""
    node: int
    """This rank's node, from 0."""
    local_rank: int
    """This rank's place among the communicator's ranks on its node."""
    local_size: int
    """How many of the communicator's ranks are on this node."""

    def __init__(self, core: Core) -> None:
        """Use `zcoll.world()` or `Comm.from_mpi`."""
        self.rank, self.size = core.rank, core.size
        self.node, self.local_rank, self.local_size = core.node, core.local_rank, core.local_size
        self._started, self._persistent = Calls(core, "started"), Calls(core, "persistent")

    def __repr__(self) -> str:
        return f"<zcoll.Comm, rank {self.rank} of {self.size}>"

    @staticmethod
    def world() -> "Comm":
        """Collective. All the ranks that `zcoll run`, `mpiexec`, `srun` or torchrun has started, or a job of one."""
        return Comm(Core.world())

    @staticmethod
    def from_mpi(comm: Any) -> "Comm":
        """Collective. The ranks of an mpi4py communicator, in their order there."""
        return Comm(
            Core.from_allgather(comm.Get_rank(), comm.Get_size(), lambda own: b"".join(comm.allgather(own)), None)
        )

    def dup(self) -> "Comm":
        """Collective. The same ranks, with calls of their own."""
        return Comm(self._core.dup())

    @overload
    def split(self, colour: int, key: int = 0) -> "Comm": ...
    @overload
    def split(self, colour: int | None, key: int = 0) -> "Comm | None": ...
    def split(self, colour: int | None, key: int = 0) -> "Comm | None":
        """Collective. The ranks that give the same colour, ordered by key. A rank that gives None gets None."""
        core = self._core.split(colour, key)
        return None if core is None else Comm(core)

    def shrink(self) -> "Comm":
        """Collective among the survivors of a dead rank, who get a communicator that works."""
        return Comm(self._core.shrink())

    def shrink_anyway(self) -> "Comm":
        """Like shrink(), which fails on the smaller side of a split network. This goes on there too."""
        return Comm(self._core.shrink_anyway())

    def close(self) -> None:
        """Collective. Ends the communicator, and raises if the ranks have differed in any call."""
        self._core.close()

    def abort(self, reason: object = "no reason was given") -> None:
        """Makes the calls of every rank on this communicator raise `zcoll.Error`, with the reason."""
        self._core.abort(str(reason))

    def set_name(self, name: str) -> None:
        """Names it in this rank's warnings, errors, trace and answers to `zcoll status`."""
        self._core.set_name(name)

    def set_timeout(self, seconds: float | None) -> None:
        """Makes a call that waits for longer raise `zcoll.Timeout`, here and on communicators made from this one."""
        self._core.set_timeout(seconds)

    def window(self, shape: Shape, dtype: DTypeLike = float) -> Window:
        """Collective. A zeroed array on each rank that the others can reach. The shapes may differ."""
        return Window(self._core, shape, dtype)

    ibarrier, barrier_init = _later_forms(Calls.barrier)
    ibcast, bcast_init = _later_forms(Calls.bcast)
    igather, gather_init = _later_forms(Calls.gather)
    iscatter, scatter_init = _later_forms(Calls.scatter)
    iallgather, allgather_init = _later_forms(Calls.allgather)
    ialltoall, alltoall_init = _later_forms(Calls.alltoall)
    iallreduce, allreduce_init = _later_forms(Calls.allreduce)
    ireduce, reduce_init = _later_forms(Calls.reduce)
    iscan, scan_init = _later_forms(Calls.scan)
    iexscan, exscan_init = _later_forms(Calls.exscan)
    isend, send_init = _later_forms(Calls.send)
    irecv, recv_init = _later_forms(Calls.recv)
    isendrecv, sendrecv_init = _later_forms(Calls.sendrecv)
    ireduce_scatter, reduce_scatter_init = _later_forms(Calls.reduce_scatter)
    gatherv, igatherv, gatherv_init = _forms(_uneven.gatherv)
    iscatterv, scatterv_init = _later_forms(Calls.scatterv)
    iallgatherv, allgatherv_init = _later_forms(Calls.allgatherv)
    ialltoallv, alltoallv_init = _later_forms(Calls.alltoallv)

    def probe(self, source: int | None = None, tag: int | None = None) -> Status:
        """Waits for a message, and leaves it to be received. None takes any source or tag."""
        return _messages.probe(self._core, source, tag)[0]

    def iprobe(self, source: int | None = None, tag: int | None = None) -> Status | None:
        """A probe that returns None if no such message has come."""
        found = self._core.try_probe(self._core.source_in(source), tag_of(tag))
        return None if found is None else Status(*found)

    send_object, isend_object = _forms(_objects.send)[:2]

    def recv_object(self, source: int | None = None, tag: int | None = None) -> Any:
        """Returns what `send_object` sent. Like every call on objects it unpickles, and so trusts the other ranks."""
        return _objects.recv(self._core, source, tag)

    def sendrecv_object(self, value: object, dest: int, source: int | None = None, tag: int = 0) -> Any:
        """Sends an object, and returns one that it receives meanwhile."""
        sending = self.isend_object(value, dest, tag)
        received = self.recv_object(source, tag)
        sending.wait()
        return received

    def bcast_object(self, value: object = None, root: int = 0) -> Any:
        """Returns the root's object on every rank."""
        if self.rank != root:
            return _objects.move(self._core, "bcast", [], 1, root)[0]
        _objects.move(self._core, "bcast", [value], 0, root)
        return value

    def gather_object(self, value: object, root: int = 0) -> list[Any] | None:
        """Returns a list of every rank's object on the root, and None elsewhere."""
        return _objects.move(self._core, "gatherv", [value], self.size * (self.rank == root), root) or None

    def scatter_object(self, values: Iterable[object] | None = None, root: int = 0) -> Any:
        """Returns this rank's item of the root's list."""
        outgoing = _objects.one_each(self._core, values) if self.rank == root else []
        return _objects.move(self._core, "scatterv", outgoing, 1, root)[0]

    def allgather_object(self, value: object) -> list[Any]:
        """Returns a list of every rank's object."""
        return _objects.move(self._core, "allgatherv", [value], self.size)

    def alltoall_object(self, values: Iterable[object]) -> list[Any]:
        """Sends an item to each rank, and returns a list of what they send."""
        return _objects.move(self._core, "alltoallv", _objects.one_each(self._core, values), self.size)

    def allreduce_object(self, value: T, combine: Callable[[T, T], T] = operator.add) -> T:
        """Combines every rank's object, in rank order."""
        values: list[T] = self.allgather_object(value)
        return functools.reduce(combine, values)
