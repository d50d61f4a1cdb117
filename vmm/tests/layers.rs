//! Imports run one way: each module of the library uses only those that `lib.rs` lists before it.

#![cfg(not(target_arch = "riscv64"))]

use std::fs;
use std::path::{Path, PathBuf};

fn sources(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => Vec::from_iter(entries.flat_map(|entry| sources(&entry.unwrap().path()))),
        Err(_) => vec![path.with_extension("rs")],
    }
}

#[test]
fn no_module_uses_one_above_it() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let library = fs::read_to_string(root.join("lib.rs")).unwrap();
    let declared =
        |line: &'_ str| Some(line.strip_prefix("pub mod ")?.strip_suffix(';')?.to_owned());
    let modules = Vec::from_iter(library.lines().filter_map(declared));
    assert!(modules.len() > 10);
    for (index, module) in modules.iter().enumerate() {
        for file in sources(&root.join(module))
            .iter()
            .filter(|file| file.exists())
        {
            let text = fs::read_to_string(file).unwrap();
            for path in text.split("crate::").skip(1) {
                let line = path.lines().next().unwrap();
                let used = if line.starts_with('{') {
                    line
                } else {
                    line.split(':').next().unwrap()
                };
                let mut names = used.split(|c: char| !c.is_alphanumeric() && c != '_');
                let above =
                    names.find(|name| modules[index + 1..].iter().any(|later| later == name));
                assert_eq!(above, None, "{file:?} imports upwards");
            }
        }
    }
}
