"""Calls that make their own output, and calls on objects."""

import tracemalloc
import unittest
from itertools import product
from typing import Any

import numpy as np
from job import comm, left, rank, right, size
from numpy.testing import assert_array_equal
from numpy.typing import NDArray

COUNTS = list(range(size))
JOINED = np.repeat(np.arange(size), COUNTS)


class Outputs(unittest.TestCase):
    def test_equal_shares(self) -> None:
        table = np.arange(2.0 * size).reshape(size, 2)
        assert_array_equal(comm.allgather(table[rank]), table)
        assert_array_equal(comm.gather(rank, root=1), range(size) if rank == 1 else None)
        assert_array_equal(comm.scatter(None if rank else table), table[rank], strict=True)
        assert_array_equal(comm.scatter(None if rank else table.ravel()), table[rank], strict=True)
        self.assertEqual(comm.scatter(None if rank else table[:, 0]), 2 * rank)
        assert_array_equal(comm.alltoall(table), [table[rank]] * size)
        assert_array_equal(comm.reduce_scatter(table, op="avg"), table[rank])

    def test_flat_arrays_with_counts_and_without(self) -> None:
        own = np.full(rank, rank)
        assert_array_equal(comm.allgatherv(own), JOINED)
        assert_array_equal(comm.allgatherv(own, np.zeros_like(JOINED), counts=COUNTS), JOINED)
        assert_array_equal(comm.allgatherv(own, np.zeros(99, int)), JOINED)
        rows, counts = comm.allgatherv(np.full((rank, 2), rank), return_counts=True)
        self.assertEqual((rows[:, 1].tolist(), counts), (JOINED.tolist(), COUNTS))
        for options in ({}, {"counts": None if rank else COUNTS}):
            assert_array_equal(comm.igatherv(own, **options).wait(), None if rank else JOINED)
        assert_array_equal(comm.scatterv(None if rank else JOINED, counts=COUNTS), own)
        assert_array_equal(comm.alltoallv(JOINED + rank, counts=COUNTS), np.repeat(np.arange(size) + rank, rank))
        assert_array_equal(comm.reduce_scatter(JOINED, counts=COUNTS), size * own)

    def test_counts_cut_an_array_of_any_layout(self) -> None:
        def arrays(rows: int) -> list[NDArray[Any]]:
            plain = np.zeros((rows, 2, 3), int)
            return [plain, plain.astype(">i8"), np.zeros((rows, 2, 6), int)[::-1, :, ::2], plain.copy("F")]

        values, mine = np.arange(6 * len(JOINED)).reshape(-1, 2, 3), rank == JOINED
        for data, out in product(arrays(len(JOINED)), arrays(rank * size)):
            data[...], out[...] = values + rank, -1
            self.assertIs(comm.ialltoallv(data, out, counts=COUNTS, out_counts=[rank] * size).wait(), out)
            assert_array_equal(out, np.concatenate([values[mine] + peer for peer in range(size)]))
            assert_array_equal(comm.scatterv(data, out[:rank], counts=np.array(COUNTS)), values[mine])
            assert_array_equal(comm.reduce_scatter(data, op="max", counts=COUNTS), values[mine] + size - 1)
            assert_array_equal(comm.allgatherv(values[mine], data, counts=iter(COUNTS)), values)

    def test_an_alltoallv_may_receive_over_what_it_sends(self) -> None:
        table, counts = np.repeat(np.arange(size) + rank * size, 2), [2] * size
        comm.alltoallv(table, table, counts=counts, out_counts=counts)
        assert_array_equal(table, np.repeat(np.arange(size) * size + rank, 2))

    def test_counts_that_do_not_fit_are_refused(self) -> None:
        for counts in ([1] * (size + 1), [-1] + [1] * (size - 1), [2] * size, [2**63 - 1] * size, [2**70] * size):
            with self.assertRaisesRegex(ValueError, "the counts"):
                comm.allgatherv(np.zeros(1), np.zeros(size), counts=counts)

    def test_an_empty_part_has_no_say_in_the_dtype(self) -> None:
        parts = [np.array([rank] * peer) for peer in range(size)]
        self.assertEqual(comm.alltoallv(parts).tolist(), np.repeat(range(size), rank).tolist())

    def test_the_rows_of_an_array_serve_as_a_list(self) -> None:
        table = np.zeros((size, 4), int)
        comm.allgatherv(np.full((2, 2), rank), table)
        comm.alltoallv(table, table)
        assert_array_equal(table, rank)

    def test_messages(self) -> None:
        sending = comm.isend(np.arange(rank + 1, dtype="f4"), right, 5)
        self.assertEqual(comm.probe(tag=5), (left, 5, 4 * (left + 1)))
        self.assertEqual(comm.iprobe(left, 5).source, left)
        assert_array_equal(comm.recv(tag=5), np.arange(left + 1, dtype="f4"), strict=True)
        sending.wait()
        self.assertIsNone(comm.iprobe(tag=5))
        self.assertEqual(comm.sendrecv(rank, right, source=left), left)
        self.assertEqual(comm.sendrecv(np.ones((rank, 3)), right, source=left).shape, (left, 3))

    def test_a_split_that_a_rank_stays_out_of(self) -> None:
        rest = comm.split(0 if rank else None)
        self.assertEqual(rest and rest.allreduce(1), size - 1 if rank else None)
        self.assertEqual(comm.local_rank, comm.split(comm.node).rank)


class Objects(unittest.TestCase):
    def test_every_call(self) -> None:
        def parcel(owner: int) -> dict[str, object]:
            return {"owner": owner, "big": np.full(5000 * owner, owner), "turned": np.ones((90, 70)).T}

        every = [parcel(owner) for owner in range(size)]
        np.testing.assert_equal(comm.bcast_object(parcel(1) if rank == 1 else None, 1), parcel(1))
        np.testing.assert_equal(comm.gather_object(parcel(rank)), None if rank else every)
        np.testing.assert_equal(comm.scatter_object(None if rank else every), parcel(rank))
        np.testing.assert_equal(comm.allgather_object(parcel(rank)), every)
        np.testing.assert_equal(comm.alltoall_object(every), [parcel(rank)] * size)
        np.testing.assert_equal(comm.sendrecv_object(parcel(rank), right, left), parcel(left))
        self.assertEqual(comm.allreduce_object([rank]), list(range(size)))
        self.assertEqual(comm.gather_object(None), None if rank else [None] * size)

    def test_a_large_array_is_not_copied(self) -> None:
        parcel = None if rank else {"weights": np.ones(1 << 20)}
        tracemalloc.start()
        weights = comm.bcast_object(parcel)["weights"]
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        self.assertLess(peak, weights.nbytes * (1.1 if rank else 0.1))
        self.assertTrue(weights.flags.writeable and weights.all())
