//! A rank's neighbours on a Cartesian or graph communicator.

use std::ffi::c_int;

use zcoll::NeighbourRanks;

use super::{Handle, Host, ask};

pub struct Neighbourhood {
    pub ranks: NeighbourRanks,
    /// For each block of a call's input and of its output, whether there is a rank at the other end.
    pub sends: Vec<bool>,
    pub receives: Vec<bool>,
}

impl Neighbourhood {
    /// `None` if the communicator has no topology.
    pub unsafe fn read(host: &Host, comm: Handle, rank: usize) -> Option<Self> {
        let (mpi, rank) = (&host.mpi, rank as c_int);
        // A host may refuse a dangling array even if it is empty.
        let room = |len: c_int| vec![0; len as usize + 1];
        // SAFETY: the handle is valid, and each array has the room that is stated.
        let (is_grid, mut to, mut from) = unsafe {
            let kind = ask(|kind| (mpi.Topo_test)(comm, kind))? as isize;
            if kind == host.constant("CART") {
                let shift = |axis| ask(|[below, above]: &mut [c_int; 2]| (mpi.Cart_shift)(comm, axis, 1, below, above));
                let axes = 0..ask(|axes| (mpi.Cartdim_get)(comm, axes))?;
                let all = axes.map(shift).collect::<Option<Vec<_>>>()?.into_flattened();
                (true, all.clone(), all)
            } else if kind == host.constant("GRAPH") {
                let len = ask(|len| (mpi.Graph_neighbors_count)(comm, rank, len))?;
                let mut all = room(len);
                ask(|()| (mpi.Graph_neighbors)(comm, rank, len, all.as_mut_ptr()))?;
                (false, all.clone(), all)
            } else if kind == host.constant("DIST_GRAPH") {
                let [m, n, _] =
                    ask(|[m, n, weighted]: &mut [c_int; 3]| (mpi.Dist_graph_neighbors_count)(comm, m, n, weighted))?;
                let [mut from, mut a, mut to, mut b] = [m, m, n, n].map(room);
                let [sources, a, targets, b] = [&mut from, &mut a, &mut to, &mut b].map(|array| array.as_mut_ptr());
                ask(|()| (mpi.Dist_graph_neighbors)(comm, m, sources, a, n, targets, b))?;
                (false, to, from)
            } else {
                return None;
            }
        };
        if !is_grid {
            (_, _) = (to.pop(), from.pop());
        }
        // On a short periodic axis both neighbours are one rank. What is sent down arrives from above.
        let edges = |ranks: &[c_int], flip: usize| -> Vec<_> {
            let edge = |(index, &rank): (usize, &c_int)| {
                Some((rank.try_into().ok()?, u32::from(is_grid) * (index ^ flip) as u32))
            };
            ranks.iter().enumerate().filter_map(edge).collect()
        };
        let [sends, receives] = [&to, &from].map(|ranks| ranks.iter().map(|&rank| rank >= 0).collect());
        Some(Self { ranks: NeighbourRanks::new(&edges(&to, 0), &edges(&from, 1)), sends, receives })
    }
}
