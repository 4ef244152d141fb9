//! Collectives and messages that are long enough to go in several chunks. `zcoll check --gpu` has every kind of call.

use super::*;

/// Three chunks and a bit, of `f64`.
const COUNT: usize = (3 << 17) + 78;

fn setups() -> impl Iterator<Item = Setup> {
    let rails = Setup { spare_devices: 1, ..Setup::verbs(Config::INFINIBAND) };
    Setup::all().into_iter().chain([rails]).map(|setup| setup.with("ZCOLL_SEGMENT", 300_000))
}

/// A rank's buffer. Ranks differ in their layouts, and in whether they use the GPU.
struct Data {
    datatype: Datatype,
    on_host: Vec<f64>,
    on_gpu: Option<GpuMemory>,
}

impl Data {
    fn new(kind: usize, value: impl Fn(usize) -> f64) -> Self {
        let datatype = layout(&format!("vector({},2,{},f64)", COUNT / 2, [3, 3, 2, 2][kind % 4]));
        let on_host = filled(&datatype, value);
        Self { on_gpu: kind.is_multiple_of(2).then(|| upload(&on_host)), datatype, on_host }
    }

    fn view(&mut self) -> ViewMut<'_> {
        match &self.on_gpu {
            Some(memory) => view_of(&self.datatype, memory),
            None => self.datatype.view_mut(&mut self.on_host).unwrap(),
        }
    }

    #[track_caller]
    fn holds(&self, value: impl Fn(usize) -> f64) {
        assert!(self.on_gpu.as_ref().map_or_else(|| self.on_host.clone(), download) == filled(&self.datatype, value));
    }
}

fn each_long_collective(mut comm: Comm) {
    let (rank, size) = (comm.rank(), comm.size());
    let own = |kind: usize| Data::new(rank + kind, |index| (index + rank) as f64);
    let sum = |ranks: usize| move |index: usize| (0..ranks).map(|rank| index + rank).sum::<usize>() as f64;
    let (mut first, mut second) = (own(0), own(1));
    comm.allreduce_into(&first.view(), second.view(), Op::Sum).unwrap();
    second.holds(sum(size));
    comm.allreduce(first.view(), Op::Sum).unwrap();
    first.holds(sum(size));
    for root in [0, size - 1] {
        let (mut copied, mut reduced) = (own(root), own(2));
        scope(|scope| scope.start(&mut comm, Call::bcast(copied.view(), root))?.wait()).unwrap();
        copied.holds(|index| (index + root) as f64);
        comm.reduce(reduced.view(), Op::Sum, root).unwrap();
        reduced.holds(|index| if rank == root { sum(size)(index) } else { (index + rank) as f64 });
    }
    let (mut scanned, mut averaged) = (own(0), own(2));
    comm.scan(scanned.view(), Op::Sum).unwrap();
    scanned.holds(sum(rank + 1));
    comm.allreduce(averaged.view(), Op::Mean).unwrap();
    averaged.holds(|index| sum(size)(index) / size as f64);
}

#[test]
fn long_collectives_flow_on_one_board_and_between_nodes() {
    for size in [1, 2, 3] {
        Setup::shm().run(size, each_long_collective);
    }
    setups().skip(1).for_each(|setup| _ = setup.run(3, each_long_collective));
}

#[test]
fn a_provider_takes_a_call_on_a_gpu() {
    let setup = Setup::tcp().with("ZCOLL_UCC_LIBRARY", sharp_stand_in::path()).with("ZCOLL_SEGMENT", 300_000);
    setup.run(4, |mut comm| {
        let mut data = Data::new(comm.rank(), |index| index as f64);
        let counts = offload::counted(&mut comm, |comm| comm.allreduce(data.view(), Op::Sum));
        data.holds(|index| 4.0 * index as f64);
        assert_eq!(counts.offloaded_calls, 1);
    });
}

#[test]
fn long_messages_go_between_any_two_kinds_of_buffer() {
    for setup in setups() {
        setup.run(2, |mut comm| {
            for (sent, received) in [(0, 0), (0, 1), (0, 3), (1, 2), (3, 0)] {
                if comm.rank() == 0 {
                    comm.send(&Data::new(sent, |index| index as f64).view(), 1, 0).unwrap();
                } else {
                    let mut room = Data::new(received, |_| 0.5);
                    assert_eq!(comm.recv(room.view(), 0, 0).unwrap().bytes, 8 * COUNT);
                    room.holds(|index| index as f64);
                }
            }
        });
    }
}

#[test]
fn under_mpis_rules_messages_keep_their_order_and_need_not_fit() {
    for setup in setups() {
        setup.run(2, |comm| {
            let (mailbox, double) = (comm.mailbox(false, Box::leak(Box::default())), Datatype::of::<f64>());
            let (memory, mut last) = (upload(&Vec::from_iter((0..COUNT).map(|index| index as f64))), 0.25);
            let cases = [(1, 5), (9, 2), (COUNT, COUNT), (COUNT, COUNT / 2), (COUNT / 2, COUNT)];
            // SAFETY: each buffer holds its count, and outlives its wait.
            unsafe {
                let on_host = (&double, (&raw mut last).cast(), 1);
                if comm.rank() == 0 {
                    let sends = cases.map(|(len, _)| (&double, memory.origin(), len)).into_iter().chain([on_host]);
                    let tickets = Vec::from_iter(sends.flat_map(|data| mailbox.send(data, 1, 0, false).unwrap()));
                    return tickets.into_iter().for_each(|ticket| _ = mailbox.wait(ticket).unwrap());
                }
                let receive =
                    |room| mailbox.wait(mailbox.receive(room, Wanted::first(None, None), true).unwrap()).unwrap();
                for (len, room) in cases {
                    memory.write(bytemuck::cast_slice(&vec![-1.0; COUNT])).unwrap();
                    assert_eq!(receive((&double, memory.origin(), room)).len, 8 * len);
                    let wanted = (0..COUNT).map(|index| if index < len.min(room) { index as f64 } else { -1.0 });
                    assert!(download::<f64>(&memory).into_iter().eq(wanted), "{len} into {room}");
                }
                assert_eq!(receive(on_host).len, 8);
            }
        });
    }
}

#[test]
fn a_call_comes_after_the_work_on_its_stream() {
    extern "C" fn pause(_: *mut c_void) {
        std::thread::sleep(Duration::from_millis(30));
    }
    let pairs = layout("vector(50,2,3,f64)");
    Setup::shm().run(2, |mut comm| {
        let (mut stream, rank) = (0usize, comm.rank());
        let (data, ones) = (upload(&filled(&pairs, |_| 0.0)), upload(&filled(&pairs, |_| 1.0)));
        // SAFETY: the functions get their own arguments, and the stream is never destroyed.
        unsafe {
            in_context(|| cuda("cuStreamCreateWithPriority", [address_of(&mut stream), 1, 0]));
            let ones_but_late = || {
                data.write(bytemuck::cast_slice(&filled(&pairs, |_| 0.0))).unwrap();
                in_context(|| {
                    cuda("cuLaunchHostFunc", [stream, pause as *const () as usize]);
                    cuda(
                        "cuMemcpyAsync",
                        [data.origin().addr(), ones.origin().addr(), pairs.extent() as usize, stream],
                    );
                });
                view_of(&pairs, &data).after_stream(pointer(stream))
            };
            comm.allreduce(ones_but_late(), Op::Sum).unwrap();
            assert_eq!(download::<f64>(&data), filled(&pairs, |_| 2.0));
            // The send has to wait for its data, and the receive must not be overwritten.
            let room = ones_but_late();
            if rank == 0 { comm.send(&room, 1, 0) } else { comm.recv(&mut vec![0.0; 100], 0, 0).map(drop) }.unwrap();
            if rank == 0 { comm.send(&[3.0; 100], 1, 0) } else { comm.recv(room, 0, 0).map(drop) }.unwrap();
            cuda("cuStreamSynchronize", [stream]);
            assert_eq!(download::<f64>(&data), filled(&pairs, |_| [1.0, 3.0][rank]));
            let mut got = vec![0.0; 100];
            comm.sendrecv(&ones_but_late(), 1 - rank, &mut got, 1 - rank, 0).unwrap();
            assert_eq!(got, [1.0; 100]);
        }
    });
}

#[test]
fn on_the_stand_in_a_gpu_that_fails_gives_every_rank_an_error_and_none_a_result() {
    for is_message in [false, true] {
        let errors = Setup::shm().run(2, |mut comm| {
            let mut data = Data::new(comm.rank(), |_| 1.0);
            if let Some(memory) = &data.on_gpu {
                // SAFETY: the stand-in has this function.
                unsafe { DRIVER.get::<extern "C" fn(*mut c_void)>(b"stand_in_break") }.unwrap()(memory.origin());
            }
            let outcome = match (is_message, comm.rank()) {
                (false, _) => comm.allreduce(data.view(), Op::Sum),
                (true, 0) => comm.send(&data.view(), 1, 0),
                (true, _) => comm.recv(data.view(), 0, 0).map(drop),
            };
            outcome.unwrap_err().to_string()
        });
        assert!(errors.iter().all(|error| error.contains("illegal memory access")), "{errors:?}");
    }
}
