//! Imports go one way: a module uses only those that its parent declares before it.

use std::fs;
use std::path::{Path, PathBuf};

fn sources(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.with_extension("rs")],
    }
}

/// Checks the modules that a file declares, whose paths start with `prefix`.
fn check(parent: &str, prefix: &str) {
    let parent = Path::new(env!("CARGO_MANIFEST_DIR")).join(parent);
    let text = fs::read_to_string(&parent).unwrap();
    let modules = Vec::from_iter(text.lines().filter_map(|line| line.strip_prefix("mod ")?.strip_suffix(';')));
    assert!(modules.len() > 5, "{modules:?}");
    for (index, module) in modules.iter().enumerate() {
        for file in sources(&parent.with_file_name(module)) {
            let text = fs::read_to_string(&file).unwrap();
            for path in text.split(prefix).skip(1) {
                // The path names one module, or several in braces.
                let most = if path.starts_with('{') { usize::MAX } else { 1 };
                let words = path.split(';').next().unwrap().split(|it: char| !it.is_alphanumeric() && it != '_');
                for name in words.filter(|word| !word.is_empty()).take(most) {
                    assert!(modules[..=index].contains(&name), "{} uses {prefix}{name}", file.display());
                }
            }
        }
    }
}

#[test]
fn the_engine_imports_one_way() {
    check("src/engine/mod.rs", "crate::engine::");
}

#[test]
fn the_preloaded_library_imports_one_way() {
    check("bindings/mpi/src/lib.rs", "crate::");
}
