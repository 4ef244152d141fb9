"""PyTorch's calls on a process group. The methods have the names and arguments that PyTorch gives them."""

import atexit
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._call import Call
from .._request import Request
from .._zcoll import Core, Error, cut
from ._order import Order
from ._profiler import is_profiling, profiled
from ._store import Meeting
from ._tensors import TensorCall, check_dtypes, on_current_stream
from ._work import Message, Work, failure, seconds

# PyTorch's tags are signed, so a program has none of these.
_BARRIER_TAG = 1 << 31

_Base: Any = dist.BackendBase  # type: ignore[attr-defined]
_backends: "weakref.WeakSet[Backend]" = weakref.WeakSet()


def _only(tensors: Sequence[Any]) -> Any:
    if len(tensors) != 1:
        raise ValueError(f"zcoll takes one tensor from each rank here, and got {len(tensors)}; use a coalesced form")
    return tensors[0]


def _name(name: str, description: str) -> str:
    return f"{description} ({name})" if description not in ("", "undefined") else f"group {name}"


def _settle(requests: list[Request]) -> None:
    for request in requests:
        with suppress(Error, ValueError):
            request.wait()


def _spread(source: Callable[[], Tensor], tensors: list[Tensor]) -> Callable[[], object]:
    """The step that copies a result to each of a rank's tensors."""

    def spread() -> None:
        with torch.inference_mode(not tensors[0].is_sparse), torch.no_grad():
            for tensor in tensors:
                tensor.copy_(source().to(tensor.device))

    return on_current_stream(spread, tensors[0])


@atexit.register
def _finish_all() -> None:
    """A script need not destroy its groups. One that ends in an exception is waited for no longer."""
    for backend in [] if hasattr(sys, "last_value") else list(_backends):
        backend.shutdown()


os.register_at_fork(after_in_child=_backends.clear)


class Backend(_Base):  # type: ignore[misc]
    """One process group. Messages have a communicator of their own, so they need no place among the collectives."""

    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta, name: str) -> None:
        super().__init__(rank, size)
        # A group within a larger one uses its connections.
        largest = max((backend._core for backend in _backends), key=lambda core: core.size, default=None)
        try:
            self._core: Core = Core.from_allgather(rank, size, Meeting(store, rank, size, timeout).allgather, largest)
            self._order = Order(self._core, timeout.total_seconds())
            self._messages: Core = self._core.dup()
        except Error as error:
            raise failure(error) from error
        self._messages.set_timeout(None)
        for core in (self._core, self._messages):
            core.set_name(name)
        self._in_messages, self._options = threading.RLock(), _Base.Options("zcoll", timeout)
        _backends.add(self)

    @classmethod
    def create(cls, group: Any, options: object) -> "Backend":
        return cls(
            group.store, group.group_rank, group.group_size, group.timeout, _name(group.group_id, group.group_desc)
        )

    def getBackendName(self) -> str:
        return "zcoll"

    @property
    def options(self) -> Any:
        return self._options

    @property
    def supports_splitting(self) -> bool:
        return True

    def split(self, store: Any, ranks: list[int], opts: Any) -> "Backend | None":
        own, name = self._core.rank, _name(opts.group_name, opts.group_desc)
        return Backend(store, ranks.index(own), len(ranks), opts._timeout, name) if own in ranks else None

    def perform_nocolor_split(self, device: torch.device) -> None:
        """A rank that stays out of a new group has no part in making it."""

    def set_timeout(self, timeout: timedelta) -> None:
        self._order.set_limit(timeout.total_seconds())
        self._options._timeout = timeout

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from 0."""

    def _get_sequence_number_for_group(self) -> int:
        return self._order.count

    def abort(self, reason: str = "the process group was aborted") -> None:
        for core in (self._core, self._messages):
            # One that is closed has no calls to end.
            with suppress(ValueError):
                core.abort(reason)

    def shutdown(self) -> None:
        self._order.finish()
        _backends.discard(self)

    def _call(self, outputs: Sequence[Tensor] = ()) -> TensorCall:
        call = TensorCall(self._core)
        if len(outputs) > 1:
            call.will_write(outputs)
        return call

    def _run(self, call: Call, tensors: list[Tensor], opts: Any) -> Work | None:
        return profiled(call, self._begin, tensors, opts) if is_profiling() else self._begin(call, tensors, opts)

    def _begin(self, call: Call, tensors: list[Tensor], opts: Any) -> Work | None:
        try:
            if not opts.asyncOp:
                self._order.run(call, seconds(opts.timeout))
                return None
            request = self._order.start(call, seconds(opts.timeout))
        except Error as error:
            raise failure(error) from error
        if call.after:
            # The result gets into the program's tensors whether or not it waits.
            request.when_done(lambda: None)
        return Work(request, tensors)

    def _move(self, kind: str, input: Any, output: Any, opts: Any, root: int = 0) -> Work | None:
        call = self._call()
        call.move(kind, input, output, root)
        return self._run(call, output if isinstance(output, list) else [input if output is None else output], opts)

    def _reduce(self, kind: str, inputs: Sequence[Any], outputs: list[Tensor], opts: Any) -> Work | None:
        call = self._call(outputs)
        for input, output in zip(inputs, outputs, strict=True):
            call.reduction(kind, input, output, opts.reduceOp)
        return self._run(call, outputs, opts)

    def _is_root(self, opts: Any) -> bool:
        return bool(opts.rootRank == self._core.rank)

    def barrier(self, opts: Any) -> Work | None:
        call = self._call()
        call.add("barrier", None, None)
        if earlier := self._order.running():
            call.after.append(partial(_settle, earlier))
        return self._run(call, [], opts)

    def broadcast(self, tensors: list[Tensor], opts: Any) -> Work | None:
        call, tensor = self._call(), tensors[opts.rootTensor]
        input, output = (tensor, None) if self._is_root(opts) else (None, tensor)
        call.move("bcast", input, output, opts.rootRank)
        if len(tensors) > 1:
            check_dtypes(tensors)
            call.after.append(_spread(lambda: tensor, tensors))
        return self._run(call, tensors, opts)

    def allreduce(self, tensors: list[Tensor], opts: Any) -> Work | None:
        if tensors[0].is_sparse:
            return self.allreduce_sparse(tensors, opts)
        call = self._call()
        if len(tensors) > 1 and opts.reduceOp == dist.ReduceOp.SUM:
            check_dtypes(tensors)
            call.reduction("allreduce", sum(tensors[1:], tensors[0]), tensors[0], opts.reduceOp)
            call.after.append(_spread(lambda: tensors[0], tensors))
        else:
            call.reduction("allreduce", None, _only(tensors), opts.reduceOp)
        return self._run(call, tensors, opts)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any) -> Work | None:
        return self._reduce("allreduce", [None] * len(tensors), tensors, opts)

    def allreduce_sparse(self, tensors: list[Tensor], opts: Any) -> Work:
        if opts.reduceOp != dist.ReduceOp.SUM:
            raise ValueError("zcoll only sums sparse tensors; use ReduceOp.SUM, or call to_dense()")
        own = sum(tensors[1:], tensors[0]).detach().coalesce().cpu()
        work = Work(self._order.queue(self._sum_sparse(own, tensors), seconds(opts.timeout)), tensors)
        if not opts.asyncOp:
            work.wait()
        return work

    def _sum_sparse(self, tensor: Tensor, outputs: list[Tensor]) -> Iterator[Call]:
        """The steps of a sum of sparse tensors, which is made on the CPU."""
        total: list[Tensor] = []
        deliver = _spread(lambda: total[0], outputs)

        def steps() -> Iterator[Call]:
            total.append((yield from self._gather_sparse(tensor)))
            deliver()

        return steps()

    def _gather_sparse(self, tensor: Tensor) -> Generator[Call, None, Tensor]:
        """Learns how many entries each rank has, gathers them, and adds them."""
        own, lens = (tensor.indices().T, tensor.values()), torch.empty(self._core.size, dtype=torch.int64)
        call = self._call()
        call.move("allgather", torch.tensor([len(own[1])]), lens)
        yield call
        call, counts = self._call(), lens.tolist()
        indices, values = (part.new_empty(sum(counts), *part.shape[1:]) for part in own)
        for part, whole in zip(own, (indices, values), strict=True):
            call.move("allgatherv", part, cut(whole, counts))
        yield call
        return torch.sparse_coo_tensor(indices.T, values, tensor.shape, check_invariants=True).coalesce()

    def reduce(self, tensors: list[Tensor], opts: Any) -> Work | None:
        input, output = (None, _only(tensors)) if self._is_root(opts) else (_only(tensors), None)
        call = self._call()
        call.reduction("reduce", input, output, opts.reduceOp, opts.rootRank)
        return self._run(call, tensors, opts)

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Work | None:
        return self._move("allgatherv", _only(inputs), _only(outputs), opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work | None:
        return self._move("allgather", input, output, opts)

    def all_gather_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> Work | None:
        call = self._call(outputs)
        for input, output in zip(inputs, outputs, strict=True):
            call.move("allgather", input, output)
        return self._run(call, outputs, opts)

    def allgather_coalesced(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Work | None:
        every = [room for rooms in outputs for room in rooms]
        call = self._call(every)
        for input, rooms in zip(inputs, zip(*outputs, strict=True), strict=True):
            call.move("allgatherv", input, list(rooms))
        return self._run(call, every, opts)

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Work | None:
        return self._move(
            "gatherv", _only(inputs), _only(outputs) if self._is_root(opts) else None, opts, opts.rootRank
        )

    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work | None:
        return self._move("gather", input, output if self._is_root(opts) else None, opts, opts.rootRank)

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Work | None:
        return self._move(
            "scatterv", _only(inputs) if self._is_root(opts) else None, _only(outputs), opts, opts.rootRank
        )

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Work | None:
        return self._reduce("reduce_scatterv", inputs, outputs, opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any) -> Work | None:
        return self._reduce("reduce_scatter", [input], [output], opts)

    def reduce_scatter_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> Work | None:
        return self._reduce("reduce_scatter", inputs, outputs, opts)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> Work | None:
        return self._move("alltoallv", inputs, outputs, opts)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_splits: list[int], input_splits: list[int], opts: Any
    ) -> Work | None:
        # One rank's splits may be even, and left out, while another's are not.
        size, call = self._core.size, self._call()
        parts = call.tensor(input, False).cut(size, input_splits)
        call.add("alltoallv", parts, call.tensor(output, True).cut(size, output_splits))
        return self._run(call, [output], opts)

    def _message(self, call: Call, tensors: list[Tensor], limit: float | None) -> Message:
        return profiled(call, self._post, tensors, limit) if is_profiling() else self._post(call, tensors, limit)

    def _post(self, call: Call, tensors: list[Tensor], limit: float | None) -> Message:
        try:
            with self._in_messages:
                return Message(call.request().start(), tensors, limit or self._order.limit, self.abort)
        except Error as error:
            raise failure(error) from error

    def send(self, tensors: list[Tensor], rank: int, tag: int) -> Message:
        call = TensorCall(self._messages)
        call.message("send", call.tensor(_only(tensors), False), rank, None, None, tag)
        return self._message(call, tensors, None)

    def recv(self, tensors: list[Tensor], rank: int | None, tag: int, limit: float | None = None) -> Message:
        call = TensorCall(self._messages)
        call.message("recv", None, 0, call.tensor(_only(tensors), True), rank, tag)
        return self._message(call, tensors, limit)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self.recv(tensors, None, tag)

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool) -> None:
        """Rank 0 names every rank that has not come in time."""
        nothing, others = [torch.empty(0, device="cpu")], range(1, self._core.size)
        limit = seconds(opts.timeout) or self._order.limit
        if self._core.rank > 0:
            # Rank 0 may come late, and then has the whole time limit before it.
            self.send(nothing, 0, _BARRIER_TAG).wait()
            self.recv(nothing, 0, _BARRIER_TAG, limit + self._order.limit).wait()
            return
        if not opts.timeout:
            # Here zero is a limit, as in Gloo, and the first words are Gloo's.
            raise failure(Error("Rank 0 timed out in monitoredBarrier at once; give a timeout above zero"))
        deadline, arrivals = time.monotonic() + limit, [self.recv(nothing, rank, _BARRIER_TAG) for rank in others]
        missing = [
            rank
            for rank, work in zip(others, arrivals, strict=True)
            if not (work.ends_by(deadline) and work.is_success())
        ]
        if missing:
            reason = f"ranks {missing} did not reach monitored_barrier within {limit} s"
            self.abort(reason)
            raise failure(Error(reason))
        for work in [self.send(nothing, rank, _BARRIER_TAG) for rank in others]:
            work.wait()
