"""Any Python object, by pickle. The large arrays in it travel beside the pickle, and are not copied into it."""

import pickle
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ._call import Call
from ._messages import probe
from ._zcoll import Core

_LARGE = 16 << 10


class _Packed(NamedTuple):
    head: bytes
    buffers: tuple[memoryview, ...]


def _pack(value: object) -> _Packed:
    buffers: list[memoryview] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _LARGE:
            return True
        buffers.append(buffer.raw())
        return False

    body = pickle.dumps(value, 5, buffer_callback=stays_inside)
    return _Packed(pickle.dumps(([buffer.nbytes for buffer in buffers], body)), tuple(buffers))


class _Arriving:
    def __init__(self, head: Any) -> None:
        lens, self._body = pickle.loads(head)
        self.buffers = tuple(np.empty(length, np.uint8) for length in lens)

    def load(self) -> Any:
        return pickle.loads(self._body, buffers=self.buffers)


def one_each(core: Core, values: Iterable[object] | None) -> list[object]:
    listed = [] if values is None else list(values)
    if len(listed) != core.size:
        raise ValueError(f"there are {len(listed)} objects for {core.size} ranks; give a list with one for each")
    return listed


def move(core: Core, kind: str, values: list[object], senders: int, root: int = 0) -> list[Any]:
    """Collective. Sends the values, and returns one from each sender: lengths first, then pickles, then arrays."""
    core.rank_in(root, "root")

    def step(outgoing: list[Any], incoming: list[Any]) -> None:
        input = outgoing if kind in ("scatterv", "alltoallv") else next(iter(outgoing), None)
        output = next(iter(incoming), None) if kind in ("scatterv", "bcast") else incoming
        core.run((kind, input if outgoing else None, output if incoming else None, None, root, None, None))

    packed, lens = [_pack(value) for value in values], [np.zeros(2, np.int64) for _ in range(senders)]
    step([np.array([len(head), len(buffers)], np.int64) for head, buffers in packed], lens)
    heads = [np.empty(length, np.uint8) for length, _ in lens]
    step([each.head for each in packed], heads)
    arriving = [_Arriving(head) for head in heads]
    # Only in these does every rank know whether any array travels.
    if kind not in ("bcast", "allgatherv") or any(each.buffers for each in packed) or any(count for _, count in lens):
        step([each.buffers for each in packed], [each.buffers for each in arriving])
    return [each.load() for each in arriving]


def send(call: Call, /, value: object, dest: int, tag: int = 0) -> None:
    """Sends any object, for `recv_object`."""
    head, buffers = _pack(value)
    call.message("send", head, dest, None, None, tag)
    if buffers:
        call.message("send", buffers, dest, None, None, tag)
    call.returns(None)


def recv(core: Core, source: int | None, tag: int | None) -> Any:
    status, primitive = probe(core, source, tag)
    if primitive != "u8":
        raise ValueError(f"the message from rank {status.source} is an array, and no object; receive it with recv")
    head = np.empty(status.bytes, np.uint8)
    core.run(("recv", None, head, None, 0, status.source, status.tag))
    arriving = _Arriving(head)
    if arriving.buffers:
        core.run(("recv", None, arriving.buffers, None, 0, status.source, status.tag))
    return arriving.load()
