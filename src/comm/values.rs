//! Calls that return their results: single values, and vectors whose lengths are not known ahead.

use super::{Comm, Status};
use crate::datatype::{Element, Parts, View, zeroed};
use crate::error::{Context, Result, refuse};
use crate::op::Op;

impl Comm {
    /// The root's value, on every rank. The other ranks' values are not used.
    pub fn bcast_value<T: Element>(&mut self, mut value: T, root: usize) -> Result<T> {
        self.bcast(&mut value, root).map(|()| value)
    }

    /// The combination of every rank's value.
    ///
    /// ```
    /// let mut world = zcoll::Comm::world()?;
    /// assert_eq!(world.allreduce_value(1, zcoll::Op::Sum)?, world.size());
    /// assert_eq!(world.allreduce_value(0.5, zcoll::Op::Mean)?, 0.5);
    /// # Ok::<(), zcoll::Error>(())
    /// ```
    pub fn allreduce_value<T: Element>(&mut self, mut value: T, op: Op) -> Result<T> {
        self.allreduce(&mut value, op).map(|()| value)
    }

    /// The combination of every rank's value on the root, and `None` on the other ranks.
    pub fn reduce_value<T: Element>(&mut self, mut value: T, op: Op, root: usize) -> Result<Option<T>> {
        self.reduce(&mut value, op, root).map(|()| (self.rank() == root).then_some(value))
    }

    /// The combination of this rank's value and all lower ranks'.
    pub fn scan_value<T: Element>(&mut self, mut value: T, op: Op) -> Result<T> {
        self.scan(&mut value, op).map(|()| value)
    }

    /// The combination of all lower ranks' values, which is `None` on rank 0.
    pub fn exscan_value<T: Element>(&mut self, mut value: T, op: Op) -> Result<Option<T>> {
        self.exscan(&mut value, op).map(|()| (self.rank() > 0).then_some(value))
    }

    /// Receives a message of any length. `None` takes any source, or any tag.
    ///
    /// ```
    /// let mut world = zcoll::Comm::world()?;
    /// world.send(&[3u32, 1, 4], world.rank(), 0)?;
    /// let (digits, status) = world.recv_vec::<u32>(None, 0)?;
    /// assert_eq!((digits, status.source), (vec![3, 1, 4], world.rank()));
    /// # Ok::<(), zcoll::Error>(())
    /// ```
    pub fn recv_vec<T: Element>(
        &mut self,
        from: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
    ) -> Result<(Vec<T>, Status)> {
        let found = self.probe(from, tag)?;
        let mut room = self.room(found.bytes)?;
        self.recv(&mut room, found.source, found.tag).map(|status| (room, status))
    }

    /// Copies the root's vector into every other rank's, which takes its length.
    pub fn bcast_vec<T: Element>(&mut self, data: &mut Vec<T>, root: usize) -> Result<()> {
        let bytes = self.bcast_value(View::from(&*data).len(), root)?;
        if self.rank() != root {
            *data = self.room(bytes)?;
        }
        self.bcast(data, root)
    }

    /// A vector of each rank's data on the root, and no vectors on the other ranks. The lengths may differ.
    pub fn gather_vecs<T: Element>(&mut self, data: &[T], root: usize) -> Result<Vec<Vec<T>>> {
        let mut sizes = vec![0; if self.rank() == root { self.size() } else { 0 }];
        self.gather(&View::from(data).len(), &mut sizes, root)?;
        let mut rooms = self.rooms(&sizes)?;
        self.gatherv(data, Parts::of_vectors(&mut rooms)?, root).map(|()| rooms)
    }

    /// A vector of each rank's data, on every rank. The lengths may differ.
    ///
    /// ```
    /// let mut world = zcoll::Comm::world()?;
    /// let names = world.allgather_vecs(format!("rank {}", world.rank()).as_bytes())?;
    /// assert_eq!(names[0], b"rank 0");
    /// # Ok::<(), zcoll::Error>(())
    /// ```
    pub fn allgather_vecs<T: Element>(&mut self, data: &[T]) -> Result<Vec<Vec<T>>> {
        let mut sizes = vec![0; self.size()];
        self.allgather(&View::from(data).len(), &mut sizes)?;
        let mut rooms = self.rooms(&sizes)?;
        self.allgatherv(data, Parts::of_vectors(&mut rooms)?).map(|()| rooms)
    }

    /// Sends `outgoing[i]` to rank `i`, and returns what each rank has sent to this one. The lengths may differ.
    pub fn alltoall_vecs<T: Element>(&mut self, outgoing: &[impl AsRef<[T]>]) -> Result<Vec<Vec<T>>> {
        let slices: Vec<_> = outgoing.iter().map(AsRef::as_ref).collect();
        if slices.len() != self.size() {
            refuse!(Argument, "alltoall_vecs needs a vector for each of {} ranks, not {}", self.size(), slices.len());
        }
        let sent: Vec<_> = slices.iter().map(|&slice| View::from(slice).len()).collect();
        let (input, mut sizes) = (Parts::of_slices(slices.into_iter())?, vec![0; self.size()]);
        self.alltoall(&sent, &mut sizes)?;
        let mut rooms = self.rooms(&sizes)?;
        self.alltoallv(input, Parts::of_vectors(&mut rooms)?).map(|()| rooms)
    }

    fn rooms<T: Element>(&self, sizes: &[usize]) -> Result<Vec<Vec<T>>> {
        sizes.iter().map(|&bytes| self.room(bytes)).collect()
    }

    /// Room for a message. The other ranks have gone on by now, so a failure is the communicator's.
    fn room<T: Element>(&self, bytes: usize) -> Result<Vec<T>> {
        let (mut room, len) = (Vec::new(), Status { bytes, ..Status::default() }.count::<T>());
        let reserved = room.try_reserve_exact(len).cannot(format_args!("make room for {bytes} bytes"));
        reserved.map_err(|error| self.group.fail(error))?;
        room.resize(len, zeroed());
        Ok(room)
    }
}
