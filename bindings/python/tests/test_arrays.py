"""Run on every rank of a job: zcoll run -n 3 -- python -m unittest discover -s bindings/python/tests"""

import array
import ctypes
import os
import signal
import threading
import unittest

import numpy as np
import zcoll
from job import comm, rank, size
from numpy.testing import assert_array_equal


class Views(unittest.TestCase):
    def test_a_forked_child_has_its_own_copy_of_an_array(self):
        values = zcoll.empty(10_000, np.int64)
        values[:] = 7
        if (child := os.fork()) == 0:
            total = values.sum()
            values[:] = 0
            os._exit(int(total != 70_000))
        self.assertEqual((os.waitpid(child, 0)[1], values.sum()), (0, 70_000))

    def test_a_view_is_reduced_in_place_and_its_gaps_are_left(self):
        for grid in (np.empty((9, 8, 7)), zcoll.empty((9, 8, 7), np.float32)):
            grid[...] = rank + 1
            comm.allreduce(grid[:, :, 0])
            assert_array_equal(grid[:, :, 0], size * (size + 1) / 2)
            assert_array_equal(grid[:, :, 1:], rank + 1)

    def test_ranks_give_different_views_of_one_stream(self):
        source = np.arange(48).reshape(6, 8)
        source.flags.writeable = False
        room = np.zeros((8, 3), int)
        comm.bcast(room if rank else source[::2, ::-1].T)
        assert_array_equal(room, source[::2, ::-1].T if rank else 0)

    def test_some_fields_of_a_structured_array(self):
        records = np.zeros(5, np.dtype([("id", "i2"), ("at", "f8", 3), ("name", "S3"), ("mass", "f8")], align=True))
        records[:] = (rank, [1, 2, 3], b"abc", 2)
        comm.allreduce(records[["at", "mass"]])
        self.assertEqual((records["id"][4], records["at"][4, 2], records["mass"][4]), (rank, 3 * size, 2 * size))
        self.assertEqual(comm.bcast(records, size - 1)["id"][0], size - 1)

    def test_other_buffers(self):
        self.assertEqual(comm.allreduce(array.array("i", [rank, 1]), "max").tolist(), [size - 1, 1])
        self.assertEqual(comm.bcast(bytearray(2) if rank else b"hi"), b"hi")
        self.assertEqual(comm.allreduce((ctypes.c_double * 2)(1, 2))[1], 2 * size)
        self.assertEqual(comm.allreduce(np.array(1)), size)
        self.assertEqual(comm.allreduce(np.zeros((0, 3))).size, 0)

    def test_dlpack(self):
        class Tensor:
            def __dlpack__(self, **options):
                return numbers[::-2].__dlpack__(**options)

        numbers = np.ones(6, np.complex64)
        comm.allreduce(Tensor())
        assert_array_equal(numbers, [1, size] * 3)

    def test_an_input_may_share_memory_with_the_output(self):
        numbers = np.arange(100_000.0)
        comm.allreduce(numbers, out=numbers[::-1])
        assert_array_equal(numbers[::-1], size * np.arange(100_000.0))


class Calls(unittest.TestCase):
    def test_equal_shares(self):
        own, every = np.array([rank]), np.zeros(size, int)
        comm.allgather(own, every)
        assert_array_equal(every, range(size))
        comm.alltoall(every + 10 * rank, every)
        assert_array_equal(every, 10 * np.arange(size) + rank)
        comm.gather(own, every if rank == 0 else None)
        comm.scatter(None if rank else every * 2, own)
        self.assertEqual(own[0], 2 * rank)
        comm.reduce_scatter(np.arange(size), own)
        self.assertEqual(own[0], size * rank)
        self.assertEqual(comm.scan(np.ones(1))[0], rank + 1)
        self.assertEqual(comm.exscan(np.ones(1), out=np.zeros(1))[0], rank)
        self.assertEqual(comm.reduce(np.ones(1), root=0)[0], 1 if rank else size)

    def test_lists_of_arrays(self):
        rooms, own = [np.zeros(peer + 1) for peer in range(size)], np.full(rank + 1, rank + 0.5)
        comm.allgatherv(own, rooms)
        assert_array_equal(rooms[-1], [size - 0.5] * size)
        comm.alltoallv([own + peer for peer in range(size)], rooms)
        assert_array_equal(rooms[-1], size - 0.5 + rank)
        comm.gatherv(-own, rooms)
        comm.scatterv(rooms, own)
        assert_array_equal(own, -rank - 0.5)

    def test_messages(self):
        room, left = np.zeros(4), (rank - 1) % size
        self.assertEqual(comm.sendrecv(np.full(2, float(rank)), (rank + 1) % size, room[::2], tag=3), (left, 3, 16))
        assert_array_equal(room, [left, 0, left, 0])


class Errors(unittest.TestCase):
    def test_refusals_leave_the_communicator_usable(self):
        refusals = [
            (ValueError, "read-only", lambda: comm.allreduce(np.broadcast_to(1.0, 4))),
            (ValueError, "no op", lambda: comm.allreduce(np.ones(1), "median")),
            (ValueError, "astype", lambda: comm.allreduce(np.ones(1, int), "avg")),
            (ValueError, "NumPy has no add", lambda: comm.allreduce(np.zeros(1, "M8[s]"))),
            (ValueError, "leave out `out`", lambda: comm.allreduce(1.0, out=np.float64(0))),
            (ValueError, "64 bits", lambda: comm.allreduce(1 << 63)),
            (ValueError, "give counts", lambda: comm.alltoallv(np.ones(size + 1))),
            (ValueError, "add up to", lambda: comm.alltoallv(np.ones(size + 1), counts=[1] * size)),
            (ValueError, "the root is -1", lambda: comm.bcast(1, -1)),
            (ValueError, "give `out`", lambda: comm.irecv()),
            (TypeError, "bcast_object", lambda: comm.bcast(None)),
            (TypeError, "Python objects", lambda: comm.bcast(np.array([None]))),
            (TypeError, "not list", lambda: comm.bcast([1])),
        ]
        for kind, words, call in refusals:
            self.assertRaisesRegex(kind, words, call)
        self.assertEqual(comm.allreduce(np.ones(1))[0], size)

    def test_an_abort_and_a_timeout_reach_the_others(self) -> None:
        twin, other = comm.dup(), comm.dup()
        comm.barrier()
        if rank == 0:
            twin.abort("no input file")
        self.assertRaisesRegex(zcoll.Error, "no input file", twin.barrier)
        other.set_timeout(0.1 if rank == 0 else None)
        self.assertRaises(zcoll.Error if rank else zcoll.Timeout, other.recv, None, (rank + 1) % size)
        comm.barrier()

    def test_a_mismatch_shows_both_calls(self):
        twin = comm.dup()
        with self.assertRaisesRegex(zcoll.Mismatch, "allreduce of 3 f64"):
            twin.allreduce(np.ones(4 if rank else 3))
        comm.barrier()

    def test_another_thread_runs_during_a_wait_and_ctrl_c_ends_it(self):
        twin = comm.dup()
        if rank == 0:
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with self.assertRaises(zcoll.Error if rank else KeyboardInterrupt):
            twin.recv(np.zeros(1), 0 if rank else 1)
        comm.barrier()
