"""Every dtype, against NumPy's own answer."""

import functools
import itertools
import unittest
from typing import Any

import numpy as np
import zcoll
from job import comm, rank, size
from numpy.testing import assert_array_equal
from numpy.typing import NDArray

NUMBERS = [*"?bBhHiIlLefdgFDG", "m8[s]", "M8[D]"]
UFUNCS = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "land": np.logical_and,
    "lor": np.logical_or,
    "lxor": np.logical_xor,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}


def values(owner: int, dtype: Any, count: int = 40) -> NDArray[Any]:
    numbers = np.random.default_rng(owner).integers(0, 4, count).astype(dtype)
    if numbers.dtype.kind in "fc":
        numbers[owner] = np.nan
    return numbers


class Dtypes(unittest.TestCase):
    def test_a_reduction_gives_what_the_ufunc_does_in_either_byte_order(self) -> None:
        for code, (name, ufunc) in itertools.product(NUMBERS, UFUNCS.items()):
            every = [values(owner, code) for owner in range(size)]
            own = every[rank].astype(np.dtype(code).newbyteorder("S" if rank % 2 else "="))
            try:
                expected = functools.reduce(ufunc, every)
            except TypeError:
                continue
            if code[0] != "M" or name[0] != "l":
                assert_array_equal(comm.allreduce(own, name), expected.astype(code), f"{name} of {code}")

    def test_a_long_reduction_that_numpy_runs(self) -> None:
        expected = sum(values(owner, "g", 100_000) for owner in range(size))
        assert_array_equal(comm.allreduce(values(rank, "g", 100_000)), expected)
        assert_array_equal(comm.iallreduce(values(rank, "g", 100_000)).future().result(60), expected)

    def test_any_dtype_is_moved(self) -> None:
        record = np.dtype([("id", "i2"), ("at", "f8", 3), ("name", "U2"), ("when", "M8[s]")], align=True)
        for dtype in map(np.dtype, [*NUMBERS, "S3", "U5", "V8", record]):
            sent = np.arange(6).astype(dtype)[::-2]
            room = np.zeros(3, dtype.newbyteorder("S" if rank % 2 else "="))
            assert_array_equal(comm.bcast(room if rank else sent), sent, str(dtype))
            assert_array_equal(comm.allgather(sent.astype(room.dtype))[-1], sent, str(dtype))

    def test_numbers_come_back_as_they_went_in(self) -> None:
        for number, total in [
            (2, 2 * size),
            (0.5, size / 2),
            (1j, size * 1j),
            (True, True),
            (np.float32(1), np.float32(size)),
        ]:
            result = comm.allreduce(number)
            self.assertEqual((result, type(result)), (total, type(total)))
        self.assertEqual(comm.allreduce(rank, "avg"), (size - 1) / 2)
        self.assertEqual(comm.reduce(1, root=1), size if rank == 1 else None)
        self.assertEqual((comm.scan(1), comm.exscan(1), comm.bcast(rank, 1)), (rank + 1, rank or None, 1))

    def test_minloc_and_maxloc(self) -> None:
        self.assertEqual(comm.allreduce((abs(rank - 1.0), 10 * rank), "minloc"), (0.0, 10))
        highest, owners = comm.allreduce(np.array([rank, 7.0, np.nan if rank == 1 else 9]), "maxloc")
        assert_array_equal((highest, owners), ([size - 1, 7, np.nan], [size - 1, 0, 1]))
        records = np.array([(-rank, 5, rank)] * 2, [("cost", ">f4"), ("other", "i1"), ("who", "i2")])
        comm.allreduce(records[["cost", "who"]], "minloc")
        self.assertEqual(records.tolist(), [(1 - size, 5, size - 1)] * 2)

    def test_an_integer_on_one_rank_and_a_float_on_another_is_an_error(self) -> None:
        for op in ("sum", "minloc"):
            self.assertRaises(zcoll.Mismatch, comm.dup().allreduce, 0.5 if rank else 0, op)
            comm.barrier()
