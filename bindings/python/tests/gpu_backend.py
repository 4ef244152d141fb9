"""The backend on a real GPU, against Gloo: torchrun --standalone --nproc-per-node 2 bindings/python/tests/gpu_backend.py"""

import unittest

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

dist.init_process_group("zcoll")
gloo, rank, size = dist.new_group(backend="gloo"), dist.get_rank(), dist.get_world_size()
# The cycles for which a kernel keeps a stream busy, which are tens of milliseconds.
DELAY = 50_000_000


def train(group: dist.ProcessGroup, is_compressed: bool) -> list[Tensor]:
    torch.manual_seed(rank)
    layers = nn.Linear(64, 1024), nn.BatchNorm1d(1024), nn.Tanh(), nn.Linear(1024, 1024), nn.Tanh(), nn.Linear(1024, 3)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).cuda(), process_group=group, bucket_cap_mb=1)
    if is_compressed:
        model.register_comm_hook(group, fp16_compress_hook)
    first, optimiser = model.module[0].weight.detach().clone(), torch.optim.SGD(model.parameters(), 0.05)
    for _ in range(20):
        optimiser.zero_grad()
        nn.functional.mse_loss(model(torch.randn(32, 64, device="cuda")), torch.randn(32, 3, device="cuda")).backward()
        optimiser.step()
    assert not torch.allclose(first, model.module[0].weight), "the model has not learnt"
    return [weights.detach().cpu() for weights in model.parameters()]


class OnGpu(unittest.TestCase):
    def test_ddp_has_gloos_weights(self) -> None:
        for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
            for is_compressed in (False, True):
                with torch.cuda.stream(stream):
                    # A sum of two has only one order.
                    exact = {"rtol": 0.0, "atol": 0.0} if size == 2 else {}
                    torch.testing.assert_close(
                        train(dist.group.WORLD, is_compressed), train(gloo, is_compressed), **exact
                    )

    def test_calls_come_after_the_current_stream(self) -> None:
        for dtype, op in [(torch.float32, dist.ReduceOp.SUM), (torch.int32, dist.ReduceOp.AVG)]:
            with torch.cuda.stream(torch.cuda.Stream()):
                tensor = torch.zeros(1 << 20, dtype=dtype, device="cuda")
                torch.cuda._sleep(DELAY)
                tensor += 6
                work = dist.all_reduce(tensor[::2], op, async_op=True)
            work.wait()
            self.assertEqual(tensor[-2:].tolist(), [6 * size if op == dist.ReduceOp.SUM else 6, 6])

    def test_lists_messages_and_sparse_tensors(self) -> None:
        own, rooms = torch.full((3,), float(rank), device="cuda"), [torch.empty(3, device="cuda") for _ in range(size)]
        dist.all_gather(rooms, own)
        self.assertEqual([room[2].item() for room in rooms], list(range(size)))
        sending = dist.isend(own, (rank + 1) % size)
        dist.recv(rooms[rank], (rank - 1) % size)
        sending.wait()
        self.assertEqual(rooms[rank][0].item(), (rank - 1) % size)
        sparse = torch.eye(size, device="cuda")[rank].to_sparse()
        dist.all_reduce(sparse)
        self.assertEqual(sparse.to_dense().tolist(), [1] * size)


unittest.main()
