//! Where on its host a rank runs, as sysfs tells it.

use bytemuck::{Pod, Zeroable};

use crate::settings::Settings;

/// The ranks of a node with equal numbers share a NUMA domain, and then a last-level cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Place {
    pub domain: u8,
    pub cache: u8,
}

/// For a rank that may run in several, or whose system does not say.
const ANYWHERE: u8 = u8::MAX;

fn domain_of(root: &str, cpu: usize) -> Option<usize> {
    let names = std::fs::read_dir(format!("{root}/cpu{cpu}")).ok()?.flatten().map(|entry| entry.file_name());
    names.into_iter().find_map(|name| name.to_str()?.strip_prefix("node")?.parse().ok())
}

/// The first CPU that shares its level-3 cache.
fn cache_of(root: &str, cpu: usize) -> Option<usize> {
    let list = std::fs::read_to_string(format!("{root}/cpu{cpu}/cache/index3/shared_cpu_list")).ok()?;
    list.split([',', '-', '\n']).next()?.parse().ok()
}

impl Place {
    /// Of a rank that may run on these CPUs. `root` is the folder that describes them.
    pub(in crate::engine) fn read(root: &str, cpus: &[usize]) -> Self {
        let common = |of: fn(&str, usize) -> Option<usize>| {
            let first = of(root, *cpus.first()?)?;
            cpus[1..].iter().all(|&cpu| of(root, cpu) == Some(first)).then_some((first % usize::from(ANYWHERE)) as u8)
        };
        Self { domain: common(domain_of).unwrap_or(ANYWHERE), cache: common(cache_of).unwrap_or(ANYWHERE) }
    }

    /// Of every rank, given its node, if `ZCOLL_RANKS_PER_DOMAIN` pretends them.
    pub fn pretended(nodes: &[u32], settings: &Settings) -> Option<Vec<Self>> {
        let ([cache, domain], mut seen) = (settings.ranks_per_domain?, vec![0; nodes.len()]);
        let place = |&node: &u32| {
            let nth = seen[node as usize];
            seen[node as usize] += 1;
            Self { domain: (nth / domain) as u8, cache: (nth % domain / cache) as u8 }
        };
        Some(nodes.iter().map(place).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_is_placed_where_all_its_cpus_are() {
        let root = tempfile::tempdir().unwrap();
        for cpu in 0..8 {
            let (folder, first) = (root.path().join(format!("cpu{cpu}")), cpu / 2 * 2);
            std::fs::create_dir_all(folder.join(format!("node{}", cpu / 4))).unwrap();
            std::fs::create_dir_all(folder.join("cache/index3")).unwrap();
            std::fs::write(folder.join("cache/index3/shared_cpu_list"), format!("{first}-{},64\n", first + 1)).unwrap();
        }
        let read = |cpus: &[usize]| bytemuck::cast::<_, [u8; 2]>(Place::read(root.path().to_str().unwrap(), cpus));
        let expected = [[1, 6], [0, 2], [1, ANYWHERE], [ANYWHERE; 2], [ANYWHERE; 2]];
        assert_eq!([&[7][..], &[2, 3], &[5, 6], &[3, 4], &[9]].map(read), expected);
    }
}
