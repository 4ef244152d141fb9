"""The job that the tests of every file share."""

import zcoll

comm = zcoll.world()
rank, size = comm.rank, comm.size
left, right = (rank - 1) % size, (rank + 1) % size
