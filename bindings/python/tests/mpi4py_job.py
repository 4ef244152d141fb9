"""From an mpi4py communicator: mpiexec -n 3 python bindings/python/tests/mpi4py_job.py"""

import numpy as np
import zcoll
from mpi4py import MPI

backwards = MPI.COMM_WORLD.Split(0, -MPI.COMM_WORLD.rank)
comm = zcoll.Comm.from_mpi(backwards)
assert comm.rank == backwards.rank and comm.size > 1
assert comm.allreduce(np.ones(6)[::2]).tolist() == [comm.size] * 3
print(f"mpi4py: rank {comm.rank} of {comm.size} passed")
