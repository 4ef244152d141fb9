"""PyTorch's calls on a process group. The methods have the names and arguments that PyTorch gives them."""

import threading
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._arrays import cut
from .._call import Call, Received
from .._request import Request
from .._zcoll import Core, Error
from ._store import Meeting
from ._tensors import TensorCall
from ._work import Work, failure, seconds

# PyTorch's tags are signed, so a program has none of these.
_BARRIER_TAG = 1 << 31

_Base: Any = dist.BackendBase  # type: ignore[attr-defined]
_backends: "weakref.WeakSet[Backend]" = weakref.WeakSet()


def _only(tensors: Sequence[Any]) -> Any:
    if len(tensors) != 1:
        raise ValueError(f"zcoll takes one tensor from each rank here, and got {len(tensors)}; use a coalesced form")
    return tensors[0]


def _as_received(received: Received) -> Received:
    return received


class Backend(_Base):  # type: ignore[misc]
    """One process group. Messages have a communicator of their own, so they need no place among the collectives."""

    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        # A group within a larger one uses its connections.
        largest = max((backend._core for backend in _backends), key=lambda core: core.size, default=None)
        try:
            self._core: Core = Core.from_allgather(rank, size, Meeting(store, rank, size, timeout).allgather, largest)
            self._core.set_timeout(timeout.total_seconds())
            self._messages: Core = self._core.dup()
        except Error as error:
            raise failure(error) from error
        # A receive may be posted long before its message, so its time runs only while the program waits.
        self._messages.set_timeout(None)
        self._locks = {self._core: threading.RLock(), self._messages: threading.RLock()}
        self._options, self._limit = _Base.Options("zcoll", timeout), timeout.total_seconds()
        _backends.add(self)

    @classmethod
    def create(cls, group: Any, options: object) -> "Backend":
        return cls(group.store, group.group_rank, group.group_size, group.timeout)

    def getBackendName(self) -> str:
        return "zcoll"

    @property
    def options(self) -> Any:
        return self._options

    def set_timeout(self, timeout: timedelta) -> None:
        with self._locks[self._core]:
            self._core.set_timeout(timeout.total_seconds())
        self._options._timeout, self._limit = timeout, timeout.total_seconds()

    def _set_sequence_number_for_group(self) -> None:
        """PyTorch numbers calls to find mismatches, which zcoll finds by itself."""

    def abort(self, reason: str = "the process group was aborted") -> None:
        for core in self._locks:
            # One that is closed has no calls to end.
            with suppress(ValueError):
                core.abort(reason)

    def shutdown(self) -> None:
        _backends.discard(self)

    def _call(self) -> TensorCall:
        return TensorCall(self._core, False)

    def _start(self, call: Call, tensors: list[Tensor], limit: float | None = None) -> Work:
        call.result = _as_received
        try:
            with self._locks[call.core]:
                return Work(Request(call).start(), tensors, limit, self.abort)
        except Error as error:
            raise failure(error) from error

    def _run(self, call: Call, tensors: list[Tensor], opts: Any) -> Work | None:
        if opts.asyncOp:
            return self._start(call, tensors)
        try:
            with self._locks[call.core]:
                for part in call.parts:
                    call.core.run(part)
            for step in call.after:
                step()
        except Error as error:
            raise failure(error) from error
        return None

    def _move(self, kind: str, input: Any, output: Any, opts: Any, root: int = 0) -> Work | None:
        call = self._call()
        call.move(kind, input, output, root)
        return self._run(call, output if isinstance(output, list) else [input if output is None else output], opts)

    def _reduce(self, kind: str, inputs: Sequence[Any], outputs: list[Tensor], opts: Any) -> Work | None:
        call = self._call()
        for input, output in zip(inputs, outputs, strict=True):
            call.reduction(kind, input, output, opts.reduceOp)
        return self._run(call, outputs, opts)

    def _is_root(self, opts: Any) -> bool:
        return bool(opts.rootRank == self._core.rank)

    def barrier(self, opts: Any) -> Work | None:
        call = self._call()
        call.add("barrier", None, None)
        return self._start(call, [], seconds(opts.timeout))

    def broadcast(self, tensors: list[Tensor], opts: Any) -> Work | None:
        root = opts.rootRank
        input, output = (_only(tensors), None) if root == self._core.rank else (None, _only(tensors))
        return self._move("bcast", input, output, opts, root)

    def allreduce(self, tensors: list[Tensor], opts: Any) -> Work | None:
        tensor, call = _only(tensors), self._call()
        if tensor.is_sparse:
            return self.allreduce_sparse(tensors, opts)
        call.reduction("allreduce", None, tensor, opts.reduceOp)
        return self._run(call, tensors, opts)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any) -> Work | None:
        return self._reduce("allreduce", [None] * len(tensors), tensors, opts)

    def allreduce_sparse(self, tensors: list[Tensor], opts: Any) -> Work | None:
        """Gathers every rank's entries, and adds them. It waits for the other ranks, to learn how many there are."""
        if opts.reduceOp != dist.ReduceOp.SUM:
            raise ValueError("zcoll only sums sparse tensors; use ReduceOp.SUM, or call to_dense()")
        tensor, call = _only(tensors).detach().coalesce(), self._call()
        own, lens = (tensor.indices().T, tensor.values()), torch.empty(self._core.size, dtype=torch.int64)
        call.move("allgather", torch.tensor([len(own[1])]), lens)
        self._start(call, []).wait()
        call, counts = self._call(), lens.tolist()
        indices, values = (part.new_empty(sum(counts), *part.shape[1:]) for part in own)
        for part, whole in zip(own, (indices, values), strict=True):
            call.move("allgatherv", part, cut(whole, counts))

        def add_up() -> None:
            with torch.no_grad():
                tensors[0].copy_(
                    torch.sparse_coo_tensor(indices.T, values, tensor.shape, check_invariants=True).coalesce()
                )

        call.after.append(add_up)
        return self._run(call, tensors, opts)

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
        call = self._call()
        for input, output in zip(inputs, outputs, strict=True):
            call.move("allgather", input, output)
        return self._run(call, outputs, opts)

    def allgather_coalesced(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Work | None:
        call = self._call()
        for input, rooms in zip(inputs, zip(*outputs, strict=True), strict=True):
            call.move("allgatherv", input, list(rooms))
        return self._run(call, [room for rooms in outputs for room in rooms], opts)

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

    def send(self, tensors: list[Tensor], rank: int, tag: int) -> Work:
        call = TensorCall(self._messages, False)
        call.message("send", call.tensor(_only(tensors), False), rank, None, None, tag)
        return self._start(call, tensors, self._limit)

    def recv(self, tensors: list[Tensor], rank: int | None, tag: int) -> Work:
        call = TensorCall(self._messages, False)
        call.message("recv", None, 0, call.tensor(_only(tensors), True), rank, tag)
        return self._start(call, tensors, self._limit)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self.recv(tensors, None, tag)

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool) -> None:
        """Rank 0 names every rank that has not come in time."""
        nothing, others = [torch.empty(0, device="cpu")], range(1, self._core.size)
        if self._core.rank > 0:
            self.send(nothing, 0, _BARRIER_TAG).wait()
            self.recv(nothing, 0, _BARRIER_TAG).wait()
            return
        limit = seconds(opts.timeout) or self._limit
        deadline, arrivals = time.monotonic() + limit, [self.recv(nothing, rank, _BARRIER_TAG) for rank in others]
        missing = [rank for rank, work in zip(others, arrivals, strict=True) if not work.succeeds_by(deadline)]
        if missing:
            reason = f"ranks {missing} did not reach monitored_barrier within {limit} s"
            self.abort(reason)
            raise failure(Error(reason))
        for work in [self.send(nothing, rank, _BARRIER_TAG) for rank in others]:
            work.wait()
