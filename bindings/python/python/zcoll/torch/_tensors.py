"""Tensors and ReduceOps, as the library takes them."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import Tensor

from .._call import Call, Received
from .._ops import ON_BOOLS
from .._zcoll import Core, Element, Foreign, Op

_PRIMITIVES = {
    torch.bool: "bool",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
    torch.complex64: "c32",
    torch.complex128: "c64",
} | {getattr(torch, f"{name}{bits}"): f"{name[0]}{bits}" for name in ("int", "uint") for bits in (8, 16, 32, 64)}
_STRIDED = torch.strided
_OPS = {
    "SUM": "sum",
    "PREMUL_SUM": "sum",
    "AVG": "avg",
    "PRODUCT": "prod",
    "MIN": "min",
    "MAX": "max",
    "BAND": "band",
    "BOR": "bor",
    "BXOR": "bxor",
}
# A ReduceOp's hash is its kind, and is much quicker to get.
_NAMES = {int(getattr(dist.ReduceOp, kind)): name for kind, name in _OPS.items()}
_PREMUL_SUM = int(dist.ReduceOp.PREMUL_SUM)  # type: ignore[call-overload]


@cache
def _element(dtype: torch.dtype, is_combined: bool) -> Element:
    """Gloo lets one rank's data be received as another dtype on the next, so what is only moved goes as bytes."""
    return Element((is_combined and _PRIMITIVES.get(dtype)) or f"contiguous({dtype.itemsize},byte)")


def check_dtypes(*operands: Tensor | list[Tensor] | None) -> None:
    """Refuses a call whose tensors on this rank differ in dtype, with the kind of error that Gloo raises."""
    first = None
    for operand in operands:
        for tensor in operand if isinstance(operand, list) else () if operand is None else (operand,):
            if first is not None and tensor.dtype != first:
                raise RuntimeError(
                    f"invalid tensor type: this call has both {first} and {tensor.dtype}; "
                    "convert one with to(), or reinterpret it with view()"
                )
            first = tensor.dtype


def _span(tensor: Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.itemsize


def on_current_stream(step: Callable[[], object], tensor: Tensor) -> Callable[[], object]:
    """A step that any thread may take later. On a GPU it runs on the stream that is current now, and is waited for."""
    if not tensor.is_cuda:
        return step
    stream = torch.cuda.current_stream(tensor.device)

    def take() -> None:
        with torch.cuda.stream(stream):
            step()
        stream.synchronize()

    return take


def _stream_of(tensor: Tensor) -> int:
    if not tensor.is_cuda:
        raise ValueError(f"zcoll takes CPU and CUDA tensors, and this one is on {tensor.device}; move it with .cpu()")
    return int(torch.cuda.current_stream(tensor.device).cuda_stream)


def _as_received(received: Received) -> Received:
    return received


@cache
def _op(kind: int, dtype: torch.dtype) -> tuple[Op, torch.dtype | None, bool]:
    """The op, the dtype in which to apply it if that is another, and whether to divide afterwards."""
    name, is_whole = _NAMES[kind], not (dtype.is_floating_point or dtype.is_complex)
    if kind == _PREMUL_SUM and is_whole:
        raise ValueError(f"PREMUL_SUM takes floating-point tensors, and this one is {dtype}; convert it")
    if name == "avg" and is_whole:
        return Op("sum"), torch.int64, True
    if dtype == torch.bool:
        return Op(ON_BOOLS[name]), None, False
    if dtype in _PRIMITIVES or is_whole:
        return Op(name), None, False
    return Op(name), torch.complex64 if dtype.is_complex else torch.float32, False


class TensorCall(Call):
    """A call whose tensors may need a stand-in: of a type that can be combined, with its lazy sign applied,
    or apart from the other outputs."""

    __slots__ = ("_is_combining", "_keeps_apart")

    def __init__(self, core: Core) -> None:
        super().__init__(core, False)
        self.result, self._is_combining, self._keeps_apart = _as_received, False, False

    def will_write(self, outputs: Sequence[Tensor]) -> None:
        """If any two share memory, all get stand-ins, which are copied back in order."""
        spans = sorted(_span(each) for each in outputs if each.layout is _STRIDED and each.numel())
        self._keeps_apart |= any(later[0] < earlier[1] for earlier, later in pairwise(spans))

    def tensor(self, tensor: Tensor, is_written: bool, dtype: torch.dtype | None = None, divisor: int = 0) -> Foreign:
        stream = None if tensor.is_cpu else _stream_of(tensor)
        if tensor.layout is not _STRIDED:
            raise ValueError(f"zcoll takes a {tensor.layout} tensor only to sum it in all_reduce; call to_dense()")
        strides = tensor.stride()
        if dtype or tensor.is_conj() or tensor.is_neg() or (is_written and (self._keeps_apart or 0 in strides)):
            tensor = self._stand_in(tensor.detach(), is_written, dtype or tensor.dtype, divisor)
            strides = tensor.stride()
        address = tensor.data_ptr()
        if not address and tensor.numel():
            raise ValueError("the tensor has no memory; give one whose storage has not been freed")
        return Foreign(tensor, address, _element(tensor.dtype, self._is_combining), tensor.shape, strides, stream)

    def _stand_in(self, tensor: Tensor, is_written: bool, dtype: torch.dtype, divisor: int) -> Tensor:
        copy = torch.empty(tensor.shape, dtype=dtype, device=tensor.device).copy_(tensor)
        # An expanded axis has one element in memory.
        once = tuple(slice(None if stride else 1) for stride in tensor.stride())

        def copy_back() -> None:
            with torch.inference_mode():
                tensor[once].copy_((copy.div(divisor, rounding_mode="trunc") if divisor else copy)[once])

        if is_written:
            self.after.append(on_current_stream(copy_back, tensor))
        return copy

    def reduction(
        self, kind: str, input: Tensor | list[Tensor] | None, output: Tensor | None, op: dist.ReduceOp, root: int = 0
    ) -> None:
        model = output if output is not None else input
        assert isinstance(model, Tensor)
        if input is not None:
            check_dtypes(input, output)
        self._is_combining, code = True, hash(op)
        combine, dtype, divides = _op(code, model.dtype)
        if code == _PREMUL_SUM:
            factor, terms = float(op.factor), model if input is None else input
            scaled = [
                each.detach().to(dtype or each.dtype) * factor
                for each in (terms if isinstance(terms, list) else [terms])
            ]
            input = scaled if isinstance(terms, list) else scaled[0]
        room = None if output is None else self.tensor(output, True, dtype, self.core.size * divides)
        self.add(kind, self.operand(input, False, dtype), room, combine, root)

    def move(
        self, kind: str, input: Tensor | list[Tensor] | None, output: Tensor | list[Tensor] | None, root: int = 0
    ) -> None:
        check_dtypes(input, output)
        self.add(kind, self.operand(input, False), self.operand(output, True), None, root)

    def operand(
        self, given: Tensor | list[Tensor] | None, is_written: bool, dtype: torch.dtype | None = None
    ) -> Foreign | list[Foreign] | None:
        if isinstance(given, list):
            if is_written:
                self.will_write(given)
            return [self.tensor(each, is_written, dtype) for each in given]
        return None if given is None else self.tensor(given, is_written, dtype)
