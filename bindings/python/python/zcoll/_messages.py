"""Messages from one rank to another."""

import math
from typing import Any

import numpy as np

from . import _dtypes
from ._arrays import numpy_dtype, shaped
from ._call import Call, Status, source_in, tag_of
from ._request import Request
from ._zcoll import Core


def probe(core: Core, source: int | None, tag: int | None) -> tuple[Status, str | None]:
    received, primitive = core.probe(source_in(core, source), tag_of(tag))
    return Status(*received), primitive


def _check_blocking(call: Call) -> None:
    if not call.is_blocking:
        raise ValueError("a receive that does not wait needs its room beforehand; give `out`, or see iprobe")


def send(call: Call, /, data: Any, dest: int, tag: int = 0) -> None:
    """Sends a message."""
    call.message("send", call.reads(data), dest, None, None, tag)
    call.returns(None)


def recv(call: Call, /, out: Any = None, source: int | None = None, tag: int | None = None) -> None:
    """Receives into `out`, and returns a `Status`. Without `out`, it returns the message as a flat array.

    None takes any source or tag.
    """
    if out is None:
        _check_blocking(call)
        (source, tag, length), primitive = probe(call.core, source, tag)
        dtype = _dtypes.of_primitive(primitive)
        out = np.empty(length // dtype.itemsize, dtype)
        call.returns(out)
    else:
        call.result = Status._make
    call.message("recv", None, 0, call.writes(out), source, tag)


def sendrecv(call: Call, /, data: Any, dest: int, out: Any = None, source: int | None = None, tag: int = 0) -> None:
    """A send and a receive at once. Without `out`, it returns what came, as rows like those of the data."""
    if out is not None:
        call.message("sendrecv", call.reads(data), dest, call.writes(out), source, tag)
        call.result = Status._make
        return
    _check_blocking(call)
    model, sending = shaped(data), Call(call.core, False)
    dtype = numpy_dtype(model)
    source = source_in(call.core, source)
    send(sending, data, dest, tag)
    call.after.append(Request(sending).start().wait)
    (source, tag, length), _ = probe(call.core, source, tag)
    count, rest = divmod(length, max(_dtypes.data_bytes(dtype) * math.prod(model.shape[1:]), 1))
    out = np.zeros(() if (len(model.shape), count) == (0, 1) else (count, *model.shape[1:]), dtype)
    if rest:
        raise ValueError(f"the message of {length} bytes is no whole number of rows like the data's; use recv for it")
    call.message("recv", None, 0, call.writes(out), source, tag)
    call.returns_like(out, data)
