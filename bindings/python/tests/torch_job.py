"""PyTorch tensors, under torchrun: torchrun --nproc-per-node 2 bindings/python/tests/torch_job.py"""

import torch
import zcoll

comm = zcoll.world()
for dtype in (torch.float32, torch.bfloat16, torch.int64):
    matrix = torch.ones(4, 6, dtype=dtype)
    comm.allreduce(matrix.T[::2])
    assert matrix[0].tolist() == [comm.size, 1] * 3
weights = torch.nn.Parameter(torch.full((3,), float(comm.rank)))
assert comm.bcast(weights, 1).tolist() == [1, 1, 1]
print(f"torch: rank {comm.rank} of {comm.size} passed")
