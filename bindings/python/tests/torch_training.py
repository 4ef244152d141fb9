"""DDP and FSDP2 against Gloo: torchrun --standalone --nproc-per-node 2 bindings/python/tests/torch_training.py"""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def train(group: dist.ProcessGroup, is_sharded: bool) -> list[Tensor]:
    torch.manual_seed(0)
    samples = TensorDataset(torch.randn(96, 17), torch.randn(96, 3))
    loader = DataLoader(samples, 8, sampler=DistributedSampler(samples), num_workers=2, multiprocessing_context="fork")
    model: nn.Module = nn.Sequential(nn.Linear(17, 301), nn.Tanh(), nn.Linear(301, 301), nn.Tanh(), nn.Linear(301, 3))
    first = [weights.detach().clone() for weights in model.parameters()]
    if is_sharded:
        for module in (*list(model.children())[::2], model):
            fully_shard(module, mesh=DeviceMesh.from_group(group, "cpu"))
    else:
        model = nn.parallel.DistributedDataParallel(model, process_group=group, bucket_cap_mb=0.1)
    optimiser = torch.optim.SGD(model.parameters(), 0.05)
    for _ in range(2):
        for inputs, targets in loader:
            optimiser.zero_grad()
            nn.functional.mse_loss(model(inputs), targets).backward()
            optimiser.step()
    last = [(weights.full_tensor() if is_sharded else weights).detach() for weights in model.parameters()]
    assert not any(map(torch.allclose, first, last)), "a layer has not learnt"
    return last


dist.init_process_group("zcoll")
gloo = dist.new_group(backend="gloo")
for sharded in (False, True):
    torch.testing.assert_close(train(dist.group.WORLD, sharded), train(gloo, sharded))
print(f"training: rank {dist.get_rank()} has Gloo's weights")
dist.destroy_process_group()
