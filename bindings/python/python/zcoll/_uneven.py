"""The steps of the collectives that move shares of any size. Parts are a list of arrays, or one array with counts."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ._arrays import elements, like, rows, shaped, writable
from ._call import Call
from ._moves import room_like
from ._zcoll import counted, cut

Counts: TypeAlias = Iterable[int] | None


def _listed(data: Any) -> list[Any] | None:
    """The arrays, if this is an iterable of them and no array itself."""
    if isinstance(data, (list, tuple)):
        return list(data)
    try:
        shaped(data)
    except TypeError:
        if isinstance(data, np.ndarray) or not isinstance(data, Iterable):
            raise
        return list(data)
    return None


def _one_each(arrays: list[Any], ranks: int) -> list[Any]:
    if len(arrays) != ranks:
        raise ValueError(
            f"there are {len(arrays)} arrays for {ranks} ranks; give one for each, or one array and counts"
        )
    return arrays


def outgoing(size: int, data: Any, counts: Counts) -> list[Any]:
    """An array for each of so many ranks."""
    arrays = _listed(data)
    if arrays is not None:
        return [shaped(array) for array in _one_each(arrays, size)]
    whole = shaped(data)
    if counts is not None:
        return cut(whole, counted(counts, size))
    if tuple(whole.shape[:1]) != (size,):
        raise ValueError("one array does not say how much is for each rank; give counts, or a list of arrays")
    return cut(whole, [1] * size)


def _model(parts: list[Any]) -> Any:
    """The part that says what dtype and rows an output has. An empty one may have been made with neither in mind."""
    return next((part for part in parts if elements(part)), parts[0])


def _tell(call: Call, kind: str, ours: Sequence[int], root: int, is_needed: bool) -> list[int]:
    """Collective. Exchanges counts of elements. A rank that has no need of them does not wait."""
    exchange, theirs = Call(call.core, True), np.zeros(call.core.size, np.int64)
    exchange.add(
        kind, np.array(ours, np.int64), None if kind == "gather" and call.core.rank != root else theirs, root=root
    )
    exchange.returns(None)
    if is_needed or call.is_blocking:
        exchange.run()
    else:
        call.after.append(exchange.request().start().wait)
    return [int(count) for count in theirs]


def incoming(call: Call, kind: str, sent: list[Any], out: Any, counts: Counts, root: int, return_counts: bool) -> None:
    """Adds the call, with room for what each rank sends. `kind` is the call of equal shares that can tell the counts."""
    size, is_receiver = call.core.size, kind != "gather" or call.core.rank == root
    arrays = _listed(out) if is_receiver and out is not None else None
    lens = counted(counts, size) if is_receiver and counts is not None else None
    rooms = None if arrays is None else [writable(array) for array in _one_each(arrays, size)]
    whole = writable(out) if is_receiver and out is not None and arrays is None else None
    model = _model(sent)
    # Only the root of a gather knows whether it has counts.
    if counts is None or kind == "gather":
        is_needed = is_receiver and rooms is None and lens is None
        told = _tell(call, kind, [elements(array) for array in sent], root, is_needed)
        lens = rows(told, (model if whole is None else whole).shape[1:]) if is_needed else lens
    if rooms is not None:
        lens = [array.shape[0] if array.shape else 1 for array in rooms]
    elif lens is None:
        out = None
    elif whole is None:
        out = like(model, (sum(lens), *model.shape[1:]))
        rooms = cut(out, lens)
    elif counts is None and whole.shape and whole.shape[0] > sum(lens):
        out, rooms = shaped(out)[: sum(lens)], cut(whole[: sum(lens)], lens)
    else:
        rooms = cut(whole, lens)
    call.add(f"{kind}v", sent if kind == "alltoall" else sent[0], rooms, root=root)
    call.returns((out, lens) if return_counts else out)


def gatherv(
    call: Call, /, data: Any, out: Any = None, root: int = 0, *, counts: Counts = None, return_counts: bool = False
) -> None:
    """Returns every rank's rows on the root, joined or in `out`. The others get None."""
    incoming(call, "gather", [shaped(data)], out, counts, call.core.rank_in(root, "root"), return_counts)


def scatterv_to_new(call: Call, data: Any, counts: Counts, root: int) -> None:
    """A scatterv with no `out`. Only the root has data."""
    parts = None if data is None else outgoing(call.core.size, data, counts)
    out = room_like(call, _model(parts) if parts else None, [tuple(part.shape) for part in parts or []], root)
    call.adds.scatterv(parts, out, root)
