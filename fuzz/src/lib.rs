//! What the fuzz targets do with their input, and the inputs that they start from.
//!
//! Each module's `run` panics on a fault, and tells whether the input got as far as real work. The
//! executables in `fuzz_targets` only hand it libFuzzer's bytes. See `docs/security.md`.

mod board;
pub mod devices;
pub mod kernel;
pub mod qmp;
pub mod sbi;
pub mod snapshot;
pub mod symbols;

#[path = "../../vsbi/tests/properties/machine.rs"]
mod machine;

pub struct Target {
    pub name: &'static str,
    pub run: fn(&[u8]) -> bool,
    pub seeds: fn() -> Vec<Vec<u8>>,
}

macro_rules! targets {
    ($($name:ident),*) => {
        &[$(Target { name: stringify!($name), run: $name::run, seeds: $name::seeds }),*]
    };
}

pub const TARGETS: &[Target] = targets![devices, kernel, qmp, sbi, snapshot, symbols];

/// An input, taken from the front. Past its end it yields zeros.
struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    fn bytes(&mut self, count: usize) -> &'a [u8] {
        let taken;
        (taken, self.0) = self.0.split_at(count.min(self.0.len()));
        taken
    }

    /// A little-endian number of up to eight bytes.
    fn number(&mut self, width: usize) -> u64 {
        let bytes = self.bytes(width).iter();
        bytes.rfold(0, |value, &byte| value << 8 | u64::from(byte))
    }

    fn byte(&mut self) -> u8 {
        self.bytes(1).first().copied().unwrap_or(0)
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[usize::from(self.byte()) % choices.len()]
    }
}

fn words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

/// A seed that is turned away at the door would leave its target fuzzing nothing.
#[test]
fn every_seed_gets_to_real_work_and_survives_being_cut_short() {
    for Target { name, run, seeds } in TARGETS {
        for (index, seed) in seeds().iter().enumerate() {
            assert!(run(seed), "seed {index} of {name} achieves nothing");
            for eighths in 0..8 {
                run(&seed[..seed.len() * eighths / 8]);
            }
        }
    }
}
