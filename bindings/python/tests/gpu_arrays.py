"""CuPy's and PyTorch's arrays on a real GPU: zcoll run -n 2 -- python3 bindings/python/tests/gpu_arrays.py"""

import threading
import unittest
from typing import Any

import cupy
import numpy as np
import torch
from job import comm, left, rank, right, size

TOTAL = size * (size + 1) // 2
# The cycles for which a kernel keeps a stream busy, which are tens of milliseconds.
DELAY = 50_000_000


def on_host(array: Any) -> Any:
    return array.get() if isinstance(array, cupy.ndarray) else array.cpu().numpy()


def both(values: Any) -> list[Any]:
    return [cupy.asarray(values), torch.tensor(values, device="cuda")]


class Arrays(unittest.TestCase):
    def test_views_are_reduced_in_place(self) -> None:
        for rows in (4, 1500):
            values = np.arange(rows * 600, dtype=np.float32).reshape(rows, 600) % 1000
            wanted = values * (rank + 1)
            wanted.T[1::2] = values.T[1::2] * TOTAL
            for matrix in both(values * (rank + 1)):
                comm.allreduce(matrix.T[1::2])
                np.testing.assert_array_equal(on_host(matrix), wanted)

    def test_outputs_are_made_on_the_gpu(self) -> None:
        for own in both(np.full((rank + 1, 3), rank)):
            for result, wanted in [
                (comm.allgather(own[0]), np.repeat(np.arange(size), 3).reshape(size, 3)),
                (comm.allgatherv(own)[:, 0], np.repeat(np.arange(size), np.arange(size) + 1)),
                (comm.alltoallv([own[:1]] * size)[:, 0], np.arange(size)),
            ]:
                self.assertIs(type(result), type(own))
                np.testing.assert_array_equal(on_host(result), wanted)
            np.testing.assert_array_equal(comm.sendrecv(own, right), np.full((left + 1, 3), left))
        for whole in both(np.arange(2.0 * size).reshape(size, 2)):
            np.testing.assert_array_equal(comm.scatter(whole), [2 * rank, 2 * rank + 1])

    def test_counts_cut_an_array_with_gaps_or_without(self) -> None:
        counts = list(range(1, size + 1))
        values = np.repeat(np.arange(4.0 * size).reshape(size, 4), counts, axis=0)
        for whole in both(values):
            for step in (1, 2):
                share = comm.reduce_scatter(whole[:, ::step], counts=counts)
                np.testing.assert_array_equal(on_host(share), size * values[values[:, 0] == 4 * rank, ::step])

    def test_one_rank_may_be_on_the_host(self) -> None:
        own = np.full(500_000, rank + 1.0)
        own = cupy.asarray(own) if rank else own
        comm.iallreduce(own).wait()
        self.assertTrue((own == TOTAL).all())

    def test_an_input_may_overlap_the_output(self) -> None:
        for data in both(np.arange(size) + 10 * rank):
            comm.alltoall(data, data)
            np.testing.assert_array_equal(on_host(data), 10 * np.arange(size) + rank)

    def test_each_start_comes_after_the_callers_stream(self) -> None:
        tensor, array = torch.zeros(1000, device="cuda"), cupy.zeros(1000)
        torch.cuda.synchronize()
        for data in (tensor, array):
            request, stream = comm.allreduce_init(data[::2]), torch.cuda.Stream()
            for turn in range(1, 4):
                with torch.cuda.stream(stream), cupy.cuda.ExternalStream(stream.cuda_stream):
                    torch.cuda._sleep(DELAY)
                    data[:] = turn
                    request.start().wait() if turn < 3 else comm.allreduce(data[::2])
                self.assertEqual(on_host(data)[-2:].tolist(), [turn * size, turn])

    def test_pooled_and_managed_memory_on_a_thread_with_no_context(self) -> None:
        for allocator in (cupy.cuda.malloc_async, cupy.cuda.malloc_managed, cupy.cuda.MemoryPool().malloc):
            with cupy.cuda.using_allocator(allocator):
                data = cupy.full(1000, rank + 1)
            thread = threading.Thread(target=comm.iallreduce(data[::2]).wait)
            thread.start()
            thread.join()
            self.assertEqual(on_host(data)[:2].tolist(), [TOTAL, rank + 1])

    def test_a_window_refuses_them(self) -> None:
        window = comm.window(4)
        self.assertRaisesRegex(ValueError, "window cannot take a buffer in a GPU", window.put, cupy.zeros(4), right)
        window.fence()


unittest.main()
