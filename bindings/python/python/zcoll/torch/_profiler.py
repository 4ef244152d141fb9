"""Showing calls in `torch.profiler`, under the names that Gloo gives its own."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.profiler import record_function

from .._call import Call
from ._work import Work

_Started = TypeVar("_Started", bound=Work | None)
_NAMES = {
    "allgather": "all_gather",
    "allgatherv": "all_gather",
    "allreduce": "all_reduce",
    "alltoallv": "all_to_all",
    "bcast": "broadcast",
    "gatherv": "gather",
    "reduce_scatterv": "reduce_scatter",
    "scatterv": "scatter",
}

is_profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled


def profiled(
    call: Call, begin: Callable[[Call, list[Tensor], Any], _Started], tensors: list[Tensor], options: Any
) -> _Started:
    """Begins a call within an event, which ends when the call does."""
    kind = call.parts[0][0] if call.parts else "nothing"
    with record_function(f"zcoll:{_NAMES.get(kind, kind)}") as event:
        work = begin(call, tensors, options)
        if work is not None:
            event._call_end_callbacks_on_future(work.get_future())
    return work
