"""Probes, and the steps of a receive that makes its own output."""

import math
from typing import Any

import numpy as np

from . import _dtypes
from ._arrays import numpy_dtype, shaped
from ._call import Call, Status
from ._zcoll import Core, tag_of


def probe(core: Core, source: int | None, tag: int | None) -> tuple[Status, str | None]:
    received, primitive = core.probe(core.source_in(source), tag_of(tag))
    return Status(*received), primitive


def _check_blocking(call: Call) -> None:
    if not call.is_blocking:
        raise ValueError("a receive that does not wait needs its room beforehand; give `out`, or see iprobe")


def recv_to_new(call: Call, source: int | None, tag: int | None) -> None:
    """Receives a message as a flat array."""
    _check_blocking(call)
    (source, tag, length), primitive = probe(call.core, source, tag)
    dtype = _dtypes.of_primitive(primitive)
    out = np.empty(length // dtype.itemsize, dtype)
    call.adds.recv(out, source, tag)
    call.returns(out)


def sendrecv_to_new(call: Call, data: Any, dest: int, source: int | None, tag: int) -> None:
    """Sends, and receives a message as rows like those of the data."""
    _check_blocking(call)
    model, sending = shaped(data), Call(call.core, False)
    dtype = numpy_dtype(model)
    sending.adds.send(data, dest, tag)
    call.after.append(sending.request().start().wait)
    (source, tag, length), _ = probe(call.core, source, tag)
    count, rest = divmod(length, max(_dtypes.data_bytes(dtype) * math.prod(model.shape[1:]), 1))
    out = np.zeros(() if (len(model.shape), count) == (0, 1) else (count, *model.shape[1:]), dtype)
    if rest:
        raise ValueError(f"the message of {length} bytes is no whole number of rows like the data's; use recv for it")
    call.adds.recv(out, source, tag)
    call.returns_like(out, data)
