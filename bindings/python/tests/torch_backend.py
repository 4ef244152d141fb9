"""The PyTorch backend's calls: torchrun --standalone --nproc-per-node 3 bindings/python/tests/torch_backend.py"""

import itertools
import threading
import time
import unittest
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.tensor
from torch import Tensor
from torch.testing import assert_close

# Nothing imports zcoll, so this goes through the entry point.
dist.init_process_group("zcoll")
rank, size = dist.get_rank(), dist.get_world_size()
left, right = (rank - 1) % size, (rank + 1) % size
Op = dist.ReduceOp


def ramp(owner: int, *shape: int) -> Tensor:
    """Its columns are neighbours in memory, and its rows are not."""
    return (torch.arange(2 * torch.Size(shape).numel()) % 3 + owner).float().view(*shape[::-1], 2)[..., 0].t()


def every(*shape: int) -> Tensor:
    return torch.stack([ramp(owner, *shape) for owner in range(size)])


class Calls(unittest.TestCase):
    def test_every_op_and_dtype(self) -> None:
        stack = every(4, 3)
        answers = {
            Op.SUM: stack.sum(0),
            Op.PRODUCT: stack.prod(0),
            Op.MIN: stack.amin(0),
            Op.MAX: stack.amax(0),
            Op.AVG: stack.mean(0),
        }
        dtypes = [
            torch.bool,
            torch.uint8,
            torch.int16,
            torch.int64,
            torch.half,
            torch.bfloat16,
            torch.double,
            torch.float8_e4m3fn,
        ]
        for (op, answer), dtype in itertools.product(answers.items(), dtypes):
            tensor = ramp(rank, 4, 3).to(dtype)
            if (op, dtype) != (Op.AVG, torch.bool):
                dist.all_reduce(tensor, op)
                assert_close(tensor.float(), answer.to(dtype).float(), msg=f"{op} of {dtype}")
        bits = torch.tensor([1 << rank])
        dist.all_reduce(bits, Op.BOR)
        self.assertEqual(bits.item(), (1 << size) - 1)

    def test_lazy_and_expanded_views(self) -> None:
        negative, wide = torch.tensor([1j]).conj().imag, torch.ones(1).expand(3)
        gathered = torch.zeros(size)
        dist.all_gather_single(gathered, negative)
        dist.all_reduce(wide)
        self.assertEqual((gathered.tolist(), wide.tolist()), ([-1] * size, [size] * 3))

    def test_rooted_calls(self) -> None:
        tensor, rooms = ramp(rank, 2, 3), list(torch.zeros(size, 2, 3))
        dist.gather(tensor, rooms if rank == 1 else None, 1)
        dist.scatter(tensor, [2 * room for room in rooms] if rank == 1 else None, 1)
        assert_close(tensor, 2 * ramp(rank, 2, 3))
        dist.reduce(tensor, 2 % size, Op.AVG)
        dist.broadcast(tensor, 2 % size, async_op=True).wait()
        assert_close(tensor, 2 * every(2, 3).mean(0))

    def test_lists_and_uneven_splits(self) -> None:
        rooms = [torch.zeros(owner, 2) for owner in range(size)]
        dist.all_gather(rooms, ramp(rank, rank, 2))
        assert_close(rooms, [ramp(owner, owner, 2) for owner in range(size)])
        own = torch.zeros(rank, 2)
        dist.reduce_scatter(own, rooms)
        assert_close(own, size * rooms[rank])
        flat = torch.zeros(size * rank, 2)
        dist.all_to_all_single(flat, torch.cat(rooms), [rank] * size, list(range(size)))
        assert_close(flat, rooms[rank].repeat(size, 1))
        back = [torch.zeros_like(room) for room in rooms]
        dist.all_to_all(back, [own] * size)
        assert_close(back, [size * room for room in rooms])

    def test_single_and_coalesced_forms(self) -> None:
        wholes, parts = [torch.zeros(size * n) for n in (2, 3)], [ramp(rank, n) for n in (2, 3)]
        group = dist.group.WORLD
        group.all_gather_single_coalesced(wholes, parts).wait()
        assert_close(wholes, [every(n).ravel() for n in (2, 3)])
        group.reduce_scatter_single_coalesced(parts, wholes).wait()
        group.allreduce_coalesced(parts).get_future().wait()
        assert_close(parts, [size * every(n).sum(0) for n in (2, 3)])
        rooms = [[torch.zeros(n) for n in (2, 3)] for _ in range(size)]
        group.allgather_coalesced(rooms, parts).wait()
        assert_close(rooms, [parts] * size)
        dist.reduce_scatter_single(parts[0], wholes[0], Op.MAX)
        assert_close(parts[0], ramp(rank, 2))

    def test_sparse_tensors_and_objects(self) -> None:
        sparse, objects = ramp(rank, 3, 2).to_sparse(1), [None] * size
        dist.all_reduce(sparse)
        assert_close(sparse.to_dense(), every(3, 2).sum(0))
        dist.all_gather_object(objects, {"rank": rank})
        self.assertEqual(objects[left], {"rank": left})

    def test_messages(self) -> None:
        room = torch.zeros(300, 200)
        sending = dist.isend(ramp(rank, 300, 200), right, tag=4)
        self.assertEqual(dist.recv(room, tag=4), left)
        sending.wait()
        for work in dist.batch_isend_irecv(
            [dist.P2POp(dist.irecv, again := torch.zeros_like(room), right), dist.P2POp(dist.isend, room, left)]
        ):
            work.wait()
        assert_close(again, ramp(rank, 300, 200))
        if rank == 0:
            self.assertRaisesRegex(RuntimeError, "Rank 0 timed out", dist.group.WORLD.monitored_barrier, timedelta())
        dist.monitored_barrier()

    def test_a_future_completes_in_the_background_and_may_wait_for_another(self) -> None:
        done, tensor = threading.Event(), torch.ones(1 << 18)

        def again(_: object) -> None:
            dist.all_reduce(tensor, async_op=True).get_future().wait()
            done.set()

        dist.all_reduce(tensor, async_op=True).get_future().then(again)
        self.assertTrue(done.wait(60))
        self.assertEqual(tensor[-1].item(), size * size)

    def test_groups_and_meshes(self) -> None:
        some, tensor = dist.new_group([0, size - 1]), torch.ones(1)
        if rank in (0, size - 1):
            dist.all_reduce(tensor, group=some)
            self.assertEqual(tensor.item(), 2)
            dist.destroy_process_group(some)
        mesh = dist.device_mesh.init_device_mesh("cpu", (size, 1), mesh_dim_names=("data", "model"))
        whole = dist.tensor.DTensor.from_local(ramp(rank, 2), mesh["data"], [dist.tensor.Shard(0)]).full_tensor()
        assert_close(whole, every(2).ravel())


class AsOnGloo(unittest.TestCase):
    def test_outputs_that_share_memory(self) -> None:
        ones, room = torch.ones(4), torch.zeros(2)
        dist.group.WORLD.allreduce_coalesced([ones, ones, ones[1:3]]).wait()
        dist.all_gather([room] * size, torch.full((2,), rank + 1.0))
        self.assertEqual((ones.tolist(), room.tolist()), ([size] * 4, [size] * 2))

    def test_several_tensors_from_each_rank(self) -> None:
        tensors = [torch.ones(1), torch.full((1,), 3.0)]
        dist.group.WORLD.allreduce(tensors).wait()
        tensors[0] += rank
        self.assertEqual(tensors[1].item(), 4 * size)
        dist.group.WORLD.broadcast(tensors).wait()
        self.assertEqual([each.item() for each in tensors], [4 * size] * 2)

    def test_bytes_arrive_as_any_dtype(self) -> None:
        room, ones = torch.zeros(1, dtype=torch.int64), torch.ones(2)
        sending = dist.isend(ones, right)
        dist.recv(room, left)
        sending.wait()
        dist.broadcast(ones if rank == 0 else room, 0)
        assert_close(room.view(torch.float32), ones)

    def test_one_rank_mixes_dtypes_only_where_gloo_allows_it(self) -> None:
        def floats(count: int = 1) -> Tensor:
            return torch.ones(2 * count)

        def whole(count: int = 1) -> Tensor:
            return torch.zeros(2 * count, dtype=torch.int32)

        def each(make: Callable[[], Tensor]) -> list[Tensor]:
            return [make() for _ in range(size)]

        def is_allowed(call: Callable[[Any], Any], group: Any) -> bool:
            try:
                call(group).wait()
            except RuntimeError:
                return False
            return True

        mean = dist.ReduceScatterOptions()
        mean.reduceOp = Op.AVG
        calls: list[Callable[[Any], Any]] = [
            lambda group: dist.all_gather_single(whole(size), floats(), group, async_op=True),
            lambda group: group.allgather([each(whole)], [floats()]),
            lambda group: group.allgather_coalesced([[whole()] for _ in range(size)], [floats()]),
            lambda group: group.alltoall(each(whole), each(floats)),
            lambda group: group.reduce_scatter([whole()], [each(floats)], mean),
            lambda group: group.allreduce([floats(), whole()]),
            lambda group: group.broadcast([floats(), whole()]),
            lambda group: group.alltoall_base(whole(size), floats(size), [], []),
        ]
        ours, gloos = (
            [is_allowed(call, group) for call in calls] for group in (dist.group.WORLD, dist.new_group(backend="gloo"))
        )
        self.assertEqual((ours, ours.count(True)), (gloos, 1))

    def test_premultiplied_sums_and_large_means(self) -> None:
        whole, share, large = torch.ones(size), torch.zeros(1), torch.full((1,), 30000, dtype=torch.half)
        dist.reduce_scatter_single(share, whole, Op.PREMUL_SUM(0.5))
        dist.all_reduce(whole, Op.PREMUL_SUM(torch.tensor([rank * 1.0])))
        dist.all_reduce(large, Op.AVG)
        self.assertEqual((share.item(), whole[0].item(), large.item()), (size / 2, sum(range(size)), 30000))

    def test_a_start_waits_for_nobody_and_a_barrier_for_all_that_came_before(self) -> None:
        sparse, dense, whole = torch.eye(2).to_sparse(), torch.ones(1), torch.tensor([2 * rank])
        if rank == 1:
            dist.recv(torch.zeros(1), 0)
        dist.all_reduce(whole, Op.AVG, async_op=True)
        dist.all_reduce(sparse, async_op=True)
        future = dist.all_reduce(dense, async_op=True).get_future()
        if rank == 0:
            dist.send(torch.zeros(1), 1)
        dist.barrier()
        assert_close(sparse.to_dense(), size * torch.eye(2))
        self.assertEqual((whole.item(), future.wait()[0].item()), (size - 1, size))

    def test_a_wait_that_runs_out_can_be_repeated(self) -> None:
        ones, room = torch.ones(1), torch.zeros(1)
        if rank == 1:
            dist.recv(room, 0)
            dist.send(ones + 6, 0)
        works = [dist.all_reduce(ones, async_op=True)] + ([dist.irecv(room, 1)] if rank == 0 else [])
        if rank == 0:
            for work in works:
                self.assertRaisesRegex(RuntimeError, "timed out", work.wait, timedelta(seconds=0.1))
            dist.send(torch.zeros(1), 1)
        self.assertTrue(all(work.wait() for work in works))
        self.assertEqual((ones.item(), room.item()), (size, 7 * (rank == 0)))

    def test_a_calls_timeout_replaces_the_groups(self) -> None:
        group, options, ones = dist.new_group(), dist.AllreduceOptions(), torch.ones(1)
        group.set_timeout(timedelta(seconds=0.2))
        options.timeout = timedelta(seconds=60)
        for call in (
            lambda: group.allreduce([ones], options).wait(),
            lambda: dist.barrier(group, timeout=options.timeout),
        ):
            time.sleep(1.5 * (rank == 1))
            call()
        self.assertEqual(ones.item(), size)
        group.set_timeout(timedelta(seconds=600))
        options.timeout = timedelta(seconds=0.2)
        if rank == 0:
            self.assertRaisesRegex(
                RuntimeError, 'has waited 200ms.*"group .*process', group.allreduce([ones], options).wait
            )
        dist.barrier()

    def test_destroying_a_group_finishes_its_work(self) -> None:
        group, data = dist.new_group(), torch.full((1 << 22,), float(rank))
        time.sleep(0.3 * (rank > 0))
        dist.broadcast(data, 0, group, async_op=rank == 0)
        dist.destroy_process_group(group)
        data += 1
        self.assertEqual(data.sum().item(), len(data))

    def test_calls_show_in_the_profiler_and_the_flight_recorder(self) -> None:
        ones, group = torch.ones(1), dist.new_group(group_desc="experts")
        with torch.profiler.profile() as profile:
            dist.broadcast(ones, 0, group)
            time.sleep(0.2 * (rank > 0))
            work = dist.all_reduce(ones, group=group, async_op=True)
            assert work is not None
            work.wait()
            time.sleep(0.1)
        events = {event.name: event.time_range.elapsed_us() for event in profile.events()}
        self.assertIn("zcoll:broadcast", events)
        self.assertGreater(events["zcoll:all_reduce"], 100_000 * (rank == 0))
        self.assertRegex(
            torch._C._distributed_c10d._dump_fr_trace_json(backend="zcoll").decode(), "experts.*all_?reduce"
        )

    def test_split_group(self) -> None:
        group, ranks = dist.split_group(None, [[size - 1, 0]]), [torch.zeros(1), torch.zeros(1)]
        if rank in (0, size - 1):
            dist.all_gather(ranks, torch.tensor([rank * 1.0]), group)
            self.assertEqual([each.item() for each in ranks], [size - 1, 0])


class Failures(unittest.TestCase):
    def tearDown(self) -> None:
        dist.barrier()

    def test_refusals(self) -> None:
        backend = dist.group.WORLD._get_backend(torch.device("cpu"))
        self.assertRaisesRegex(
            ValueError, "on meta", backend.allreduce, [torch.ones(1, device="meta")], dist.AllreduceOptions()
        )

    def test_timeouts(self) -> None:
        brief = timedelta(seconds=1)
        calls = [
            lambda group: dist.all_reduce(torch.ones(1), group=group),
            lambda group: dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future().wait(),
            lambda group: dist.recv(torch.ones(1), 1, group=group),
            lambda group: dist.monitored_barrier(group, brief),
        ]
        for call in calls:
            group, start = dist.new_group(timeout=timedelta(seconds=60)), time.monotonic()
            group.set_timeout(brief)
            if rank == 0:
                self.assertRaisesRegex(RuntimeError, "zcoll: ", call, group)
                self.assertLess(time.monotonic() - start, 30)
            dist.barrier()


if __name__ == "__main__":
    unittest.main()
