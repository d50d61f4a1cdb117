//! Seeded property tests: random histories, played against the models and against naive references.

mod machine;
mod pmu;
mod sse;
mod sse_reference;

use proptest::test_runner::{Config, RngSeed};

/// The same cases on every run. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` ask for others.
fn config() -> Config {
    let config = Config::default();
    Config {
        rng_seed: match config.rng_seed {
            RngSeed::Random => RngSeed::Fixed(1),
            chosen => chosen,
        },
        failure_persistence: None,
        ..config
    }
}
