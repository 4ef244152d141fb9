"""Data-parallel training over zcoll. Either launcher starts it:

torchrun --standalone --nproc-per-node 2 ddp.py
zcoll run -n 2 -- python ddp.py
"""

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("zcoll")
torch.manual_seed(dist.get_rank())
model = nn.parallel.DistributedDataParallel(nn.Linear(8, 1))
optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(100):
    inputs = torch.randn(32, 8)
    loss = nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()

mean = loss.detach()
dist.all_reduce(mean, dist.ReduceOp.AVG)
assert mean < 1e-6, "the model has not learnt to add"
if dist.get_rank() == 0:
    print(f"ddp: {dist.get_world_size()} ranks reached a loss of {mean:.1e}")
dist.destroy_process_group()
