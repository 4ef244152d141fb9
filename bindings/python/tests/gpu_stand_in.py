"""DLPack's arrays on the stand-in for NVIDIA's driver: zcoll run -n 2 -- python3 gpu_stand_in.py libcuda.so.1"""

import ctypes
import sys
from ctypes import byref, c_size_t
from typing import Any

import numpy as np
from job import comm, rank, size
from numpy.typing import NDArray

driver, context = ctypes.CDLL(sys.argv[1]), c_size_t()
assert (
    driver.cuInit(0) == driver.cuDevicePrimaryCtxRetain(byref(context), 0) == driver.cuCtxPushCurrent_v2(context) == 0
)
pointer_of = ctypes.pythonapi.PyCapsule_GetPointer
pointer_of.argtypes, pointer_of.restype = (ctypes.py_object, ctypes.c_char_p), ctypes.c_void_p


class Doubles:
    """Of eight doubles on the GPU, those that are `step` apart. Its library works on a stream of its own."""

    # zcoll trusts the shape of an array that has this attribute, as PyTorch's do.
    new_empty = None

    def __init__(self, step: int) -> None:
        self.step, self.shape = step, (8 // step,)
        self.address, self.stream, self.event = c_size_t(), c_size_t(), c_size_t()
        assert driver.cuMemAlloc_v2(byref(self.address), c_size_t(64)) == 0
        assert (
            driver.cuStreamCreateWithPriority(byref(self.stream), 1, 0)
            == driver.cuEventCreate(byref(self.event), 2)
            == 0
        )

    def start_copy(self, values: NDArray[np.float64], is_upload: bool) -> None:
        ends = self.address, c_size_t(values.ctypes.data)
        assert driver.cuMemcpyAsync(*ends[:: 1 if is_upload else -1], c_size_t(64), self.stream) == 0

    def __dlpack__(self, stream: int | None = None) -> Any:
        if stream:
            assert (
                driver.cuEventRecord(self.event, self.stream)
                == driver.cuStreamWaitEvent(c_size_t(stream), self.event, 0)
                == 0
            )
        # NumPy describes the view. A tensor starts with its address, and the kind of its device.
        capsule = np.zeros(8)[:: self.step].__dlpack__()
        (c_size_t * 2).from_address(pointer_of(capsule, b"dltensor"))[:] = [self.address.value, 2]
        return capsule


array, got = Doubles(2), np.zeros(8)
request = comm.allreduce_init(array)
for turn, run in enumerate(
    [lambda: comm.allreduce(array), lambda: request.start().wait(), lambda: request.start().wait()]
):
    values = np.full(8, turn + 1.0)
    array.start_copy(values, True)
    run()
    array.start_copy(got, False)
    assert driver.cuStreamSynchronize(array.stream) == 0
    assert got.tolist() == [size * (turn + 1), turn + 1] * 4, got

whole, values, counts = Doubles(1), np.arange(8.0), [3, 5]
whole.start_copy(values, True)
share = comm.ireduce_scatter(whole, np.zeros(counts[rank]), counts=counts).wait()
assert share.tolist() == (size * np.split(values, [3])[rank]).tolist(), share
print(f"gpu: rank {rank} of {size} passed")
