"""Tensors and ReduceOps, as the library takes them."""

from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor

from .._call import Call
from .._ops import ON_BOOLS
from .._zcoll import Element, Foreign, Op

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
    "AVG": "avg",
    "PRODUCT": "prod",
    "MIN": "min",
    "MAX": "max",
    "BAND": "band",
    "BOR": "bor",
    "BXOR": "bxor",
}
# A ReduceOp's hash is its kind, and is much quicker to get.
_NAMES = {hash(dist.ReduceOp(getattr(dist.ReduceOp, kind))): name for kind, name in _OPS.items()}


@cache
def _element(dtype: torch.dtype) -> Element:
    return Element(_PRIMITIVES.get(dtype, f"contiguous({dtype.itemsize},byte)"))


@cache
def _op(kind: int, dtype: torch.dtype) -> tuple[Op, torch.dtype | None, bool]:
    """The op, the dtype in which to apply it if that is another, and whether to divide afterwards."""
    if kind not in _NAMES:
        raise ValueError("zcoll has no ReduceOp.PREMUL_SUM; multiply the tensor first, and use ReduceOp.SUM")
    name, is_whole = _NAMES[kind], not (dtype.is_floating_point or dtype.is_complex)
    if name == "avg" and is_whole:
        return Op("sum"), torch.int64, True
    if dtype == torch.bool:
        return Op(ON_BOOLS[name]), None, False
    if dtype in _PRIMITIVES or is_whole:
        return Op(name), None, False
    return Op(name), torch.complex64 if dtype.is_complex else torch.float32, False


class TensorCall(Call):
    """A call whose tensors may need a stand-in: of a type that can be combined, or with its lazy sign applied."""

    __slots__ = ()

    def tensor(self, tensor: Tensor, is_written: bool, dtype: torch.dtype | None = None, divisor: int = 0) -> Foreign:
        if not tensor.is_cpu:
            raise ValueError(
                f"zcoll takes CPU tensors, and this one is on {tensor.device}; "
                'move it with .cpu(), or give CUDA tensors a backend of their own: "cpu:zcoll,cuda:nccl"'
            )
        if tensor.layout is not _STRIDED:
            raise ValueError(f"zcoll takes a {tensor.layout} tensor only to sum it in all_reduce; call to_dense()")
        strides = tensor.stride()
        if dtype or tensor.is_conj() or tensor.is_neg() or (is_written and 0 in strides):
            tensor = self._stand_in(tensor.detach(), is_written, dtype or tensor.dtype, divisor)
            strides = tensor.stride()
        address = tensor.data_ptr()
        if not address and tensor.numel():
            raise ValueError("the tensor has no memory; give one whose storage has not been freed")
        return Foreign(tensor, address, _element(tensor.dtype), tensor.shape, strides)

    def _stand_in(self, tensor: Tensor, is_written: bool, dtype: torch.dtype, divisor: int) -> Tensor:
        copy = torch.empty(tensor.shape, dtype=dtype, device="cpu").copy_(tensor)
        # An expanded axis has one element in memory.
        once = tuple(slice(None if stride else 1) for stride in tensor.stride())

        def copy_back() -> None:
            with torch.inference_mode():
                tensor[once].copy_((copy.div(divisor, rounding_mode="trunc") if divisor else copy)[once])

        if is_written:
            self.after.append(copy_back)
        return copy

    def reduction(
        self, kind: str, input: Tensor | list[Tensor] | None, output: Tensor | None, op: dist.ReduceOp, root: int = 0
    ) -> None:
        model = output if output is not None else input
        assert isinstance(model, Tensor)
        combine, dtype, divides = _op(hash(op), model.dtype)
        room = None if output is None else self.tensor(output, True, dtype, self.core.size * divides)
        self.add(kind, self.operand(input, False, dtype), room, combine, root)

    def move(
        self, kind: str, input: Tensor | list[Tensor] | None, output: Tensor | list[Tensor] | None, root: int = 0
    ) -> None:
        self.add(kind, self.operand(input, False), self.operand(output, True), None, root)

    def operand(
        self, given: Tensor | list[Tensor] | None, is_written: bool, dtype: torch.dtype | None = None
    ) -> Foreign | list[Foreign] | None:
        if isinstance(given, list):
            return [self.tensor(each, is_written, dtype) for each in given]
        return None if given is None else self.tensor(given, is_written, dtype)
