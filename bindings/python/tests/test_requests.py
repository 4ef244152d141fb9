"""Calls in the background, and windows."""

import asyncio
import gc
import threading
import time
import unittest
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import zcoll
from job import comm, left, rank, right, size
from numpy.testing import assert_array_equal


class Requests(unittest.TestCase):
    def test_a_persistent_call_reads_its_arrays_at_each_start(self) -> None:
        for dtype in ("<f8", ">f8"):
            numbers = np.zeros(50_000, dtype)
            request = comm.allreduce_init(numbers, out=numbers[::-1])
            for step in range(3):
                numbers[:] = np.arange(50_000) + step
                assert_array_equal(request.start().wait(), size * (np.arange(50_000) + step))

    def test_awaiting(self) -> None:
        async def both() -> list[int]:
            return await asyncio.gather(comm.iallreduce(1), comm.ibcast(rank, 1))

        for _ in range(200):
            self.assertEqual(asyncio.run(both()), [size, 1])

    def test_a_timeout_leaves_the_call_running(self) -> None:
        room = np.zeros(1, int)
        never, request = comm.irecv(np.zeros(1), tag=99), comm.irecv(room, left, 1)
        self.assertRaises(TimeoutError, request.wait, 0.01)
        self.assertFalse(request.test())
        self.assertRaisesRegex(ValueError, "is running", request.start)
        comm.barrier()
        comm.send(rank, right, 1)
        self.assertEqual((zcoll.wait_any([never, request]), room[0]), ((1, (left, 1, 8)), left))

    def test_a_dropped_send_arrives(self) -> None:
        comm.isend(np.full(1 << 18, rank), right, 2)
        comm.barrier()
        assert_array_equal(comm.recv(source=left, tag=2), left)

    def test_every_waiting_thread_gets_the_outcome(self) -> None:
        twin = comm.dup()
        good = twin.iallreduce(1)
        with ThreadPoolExecutor(3) as pool:
            self.assertEqual(list(pool.map(lambda _: good.wait(), range(3))), [size] * 3)
            comm.barrier()
            bad = twin.iallreduce(np.ones(rank + 1))
            for future in [bad.future(), *(pool.submit(bad.wait) for _ in range(3))]:
                self.assertIsInstance(future.exception(60), zcoll.Mismatch)
        self.assertRaises(zcoll.Mismatch, zcoll.wait_all, [good, bad])
        comm.barrier()

    def test_a_call_that_is_refused_raises_as_it_is_started_and_sends_nothing(self) -> None:
        self.assertRaises(ValueError, comm.iallgather, np.zeros(2), np.zeros(2 * size + 1))
        self.assertRaises(ValueError, comm.allgather_init, np.zeros(2), np.zeros(2 * size + 1))
        assert_array_equal(comm.iallgather(np.array(rank)).wait(), range(size))

    def test_a_started_call_can_be_started_again(self) -> None:
        numbers = np.ones(3)
        request = comm.iallreduce(numbers)
        request.wait()
        assert_array_equal(request.start().wait(), size * size)

    def test_a_future_ends_with_its_own_run(self) -> None:
        request, restarted = comm.irecv(np.zeros(1, int), rank, 3), threading.Event()
        request.when_done(restarted.wait)
        future = request.future()
        comm.send(1, rank, 3)
        while request.is_running:
            time.sleep(0.001)
        request.start()
        restarted.set()
        self.assertEqual(future.result(60), (rank, 3, 8))
        comm.send(2, rank, 3)
        request.wait()

    def test_a_request_that_has_failed_lets_go_of_its_arrays(self) -> None:
        def fail() -> "weakref.ref[object]":
            numbers = np.ones(rank + 1)
            request = comm.dup().iallreduce(numbers)
            try:
                request.wait()
            except zcoll.Mismatch:
                return weakref.ref(numbers)
            self.fail("the ranks agreed")

        numbers = fail()
        gc.collect()
        self.assertIsNone(numbers())
        comm.barrier()


class Windows(unittest.TestCase):
    def test_an_index_picks_what_it_does_in_numpy(self) -> None:
        window = comm.window((4, 5 + rank))
        for index in (..., 2, np.s_[::-1, 1], np.s_[..., 1::2], np.s_[-1, -2], np.s_[3:1]):
            window.array[...] = 0
            window.fence()
            window.put(rank + 1, right, index)
            window.accumulate(0.5, right, index)
            window.fence()
            expected = np.zeros_like(window.array)
            expected[index] = left + 1.5
            assert_array_equal(window.array, expected)
            assert_array_equal(window.get(rank, index), expected[index], strict=True)
        self.assertRaises(IndexError, window.get, 0, 4)
        self.assertRaises(TypeError, window.get, 0, [1, 2])

    def test_atomics_and_locks(self) -> None:
        window = comm.window(3, np.uint32)
        self.assertEqual(sorted(comm.allgather(window.fetch_and_op(1, 0, 0))), list(range(size)))
        self.assertEqual(comm.allreduce(int(window.compare_and_swap(0, rank + 1, 0, 1) == 0)), 1)
        for _ in range(20):
            with window.lock(0):
                window.put(window.get(0, 2) + 1, 0, 2)
        window.fence()
        self.assertEqual(window.get(0, 2), 20 * size)
