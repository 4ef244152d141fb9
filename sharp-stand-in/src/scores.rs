//! Which collectives and sizes a layer takes, by its `TUNE`.

use crate::sys::*;

const NAMES: [(&str, ucc_coll_type_t); 5] = [
    ("allgather", UCC_COLL_TYPE_ALLGATHER),
    ("allreduce", UCC_COLL_TYPE_ALLREDUCE),
    ("barrier", UCC_COLL_TYPE_BARRIER),
    ("bcast", UCC_COLL_TYPE_BCAST),
    ("reduce_scatter", UCC_COLL_TYPE_REDUCE_SCATTER),
];

fn bytes(text: &str) -> u64 {
    let size = || parse_size::Config::new().with_binary().parse_size(text).expect("a size in TUNE");
    if text == "inf" { u64::MAX } else { size() }
}

/// Whether the score is above 0. Rules are joined by `#` and their parts by `:`, and the last that applies wins.
pub fn allows(tune: &str, kind: ucc_coll_type_t, len: u64) -> bool {
    let verdict = |rule: &str| {
        let (mut applies, mut is_on) = (true, None);
        for part in rule.split(':').filter(|part| !part.is_empty() && !part.starts_with('@')) {
            if part.contains('-') {
                let mut ranges = part.split(',').map(|range| range.split_once('-').expect("a range in TUNE"));
                applies &= ranges.any(|(from, to)| (bytes(from)..bytes(to)).contains(&len));
            } else if part == "inf" || part.parse::<u32>().is_ok() {
                is_on = Some(part != "0");
            } else {
                applies &= part.split(',').any(|name| NAMES.contains(&(name, kind)));
            }
        }
        is_on.filter(|_| applies)
    };
    tune.rsplit('#').find_map(verdict).unwrap_or(true)
}

pub fn sharp_allows(tune: &str, kind: ucc_coll_type_t, len: u64) -> bool {
    NAMES.iter().any(|name| name.1 == kind) && allows(&format!("allgather,reduce_scatter:0-16k:0#{tune}"), kind, len)
}
