//! Which CPUs each rank is bound to.

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

/// An equal share of the allowed CPUs for each rank, or no binding if there are too few.
/// The threads of a core are dealt out together, so ranks share a core only when they must.
pub fn shares(ranks: usize) -> nix::Result<Vec<Option<CpuSet>>> {
    let allowed = sched_getaffinity(Pid::from_raw(0))?;
    let mut cpus: Vec<_> = (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true)).collect();
    if ranks > cpus.len() {
        return Ok(vec![None; ranks]);
    }
    let topology = |cpu: usize, name: &str| {
        let text = std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/{name}")).ok()?;
        text.trim().parse::<usize>().ok()
    };
    cpus.sort_by_cached_key(|&cpu| (topology(cpu, "physical_package_id"), topology(cpu, "core_id")));
    let share = |rank: usize| {
        let mut set = CpuSet::new();
        cpus[rank * cpus.len() / ranks..(rank + 1) * cpus.len() / ranks].iter().try_for_each(|&cpu| set.set(cpu))?;
        Ok(Some(set))
    };
    (0..ranks).map(share).collect()
}
