//! Reads from a test's module path where it wants to run.

use std::iter::repeat;
use std::path::Path;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use crate::host::parts::Kernel;
use crate::host::{self, Host, Machine, Profile};
use crate::system;

/// Tests and benchmarks differ in where they run when their path does not say.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// On the server and plain profiles.
    Test,
    /// On the server profile, counted and by the wall clock.
    Bench,
}

/// Where a case runs.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    /// On this machine, from where it can start emulated ones.
    Outside,
    On(Host),
}

impl Place {
    pub fn is_counted(&self) -> bool {
        matches!(self, Self::On(host) if host.machine.counted)
    }

    pub fn label(&self) -> String {
        match self {
            Self::Outside => "outside".into(),
            Self::On(host) => host.label(),
        }
    }
}

/// The modules that say where and how a test runs.
const PLACEMENTS: [&str; 18] = [
    "outside",
    "on_every_profile",
    "on_plain",
    "on_plic",
    "on_rich",
    "on_server",
    "counted",
    "wall_clock",
    "on_both_kernels",
    "on_linux7",
    "with_both_guests",
    "with_and_without_bridge",
    "bridged",
    "one_cpu",
    "alone",
    "as_root",
    "long",
    "debug_info",
];

/// Refuses a misspelt placement, whose test would run somewhere else. Every other module in the
/// path of `function` must be a topic: a source file under `folder`.
pub fn check_modules(folder: &Path, function: &str) -> Result<()> {
    let mut folder = folder.to_owned();
    for module in function
        .rsplit_once("::")
        .iter()
        .flat_map(|(modules, _)| modules.split("::"))
    {
        folder.push(module);
        let is_topic = folder.with_extension("rs").exists()
            && !["on_", "with_"]
                .iter()
                .any(|start| module.starts_with(start));
        ensure!(
            is_topic || PLACEMENTS.contains(&module),
            "{function} lies in `{module}`, which is neither a source file nor one of the placements {}",
            PLACEMENTS.join(", ")
        );
    }
    Ok(())
}

/// Whether the test `path` lies in a module named `module`.
pub fn within(path: &str, module: &str) -> bool {
    path.rsplit("::").skip(1).any(|part| part == module)
}

/// Every place that `path` asks for.
pub fn places(path: &str, kind: Kind) -> Vec<Place> {
    let within = |module| within(path, module);
    if within("outside") {
        return vec![Place::Outside];
    }
    let profiles: &[Profile] = match kind {
        _ if within("on_every_profile") => Profile::value_variants(),
        _ if within("on_plain") => &[Profile::Plain],
        _ if within("on_plic") => &[Profile::Plic],
        _ if within("on_rich") => &[Profile::Rich],
        _ if within("on_server") => &[Profile::Server],
        Kind::Test => &[Profile::Server, Profile::Plain],
        Kind::Bench => &[Profile::Server],
    };
    let clocks: &[bool] = match kind {
        _ if within("counted") => &[true],
        Kind::Bench if !within("wall_clock") => &[true, false],
        _ => &[false],
    };
    let kernels: &[Kernel] = match () {
        () if within("on_both_kernels") => &[Kernel::Stable, Kernel::Unstable],
        () if within("on_linux7") => &[Kernel::Unstable],
        () => &[Kernel::Stable],
    };
    let guests: &[Kernel] = match () {
        () if within("with_both_guests") => &[Kernel::Stable, Kernel::Unstable],
        () => &[Kernel::Stable],
    };
    let bridges: &[bool] = match () {
        () if within("with_and_without_bridge") => &[false, true],
        () => &[within("bridged")],
    };
    let mut places = Vec::new();
    for &profile in profiles {
        for &counted in clocks {
            for (&kernel, &guest) in kernels.iter().flat_map(|host| repeat(host).zip(guests)) {
                let machine = Machine {
                    profile,
                    counted,
                    cpus: (within("one_cpu") && !counted).then_some(1),
                    ..Machine::default()
                };
                places.extend(bridges.iter().map(|&bridge| {
                    let machine = machine.clone();
                    Place::On(Host {
                        machine,
                        kernel,
                        guest,
                        bridge,
                    })
                }));
            }
        }
    }
    places
}

/// Why this machine cannot run `path` at `place`, if it cannot.
pub fn obstacle(path: &str, place: &Place) -> Option<&'static str> {
    match place {
        Place::On(host) if host::is_native() && !host.runs_natively() => {
            Some("needs an emulated host, and this machine is a real one")
        }
        Place::On(host) if host.runs_natively() && within(path, "alone") => {
            Some("would change this machine's own set-up")
        }
        Place::On(host) if host.runs_natively() && within(path, "as_root") => {
            (!system::is_root()).then_some("needs root")
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(path: &str, kind: Kind) -> Vec<String> {
        let label = |place| match place {
            Place::Outside => "outside".into(),
            Place::On(Host {
                machine, kernel, ..
            }) => {
                format!("{:?} {kernel:?} {}", machine.profile, machine.counted)
            }
        };
        places(path, kind).into_iter().map(label).collect()
    }

    #[test]
    fn modules_combine_and_a_functions_own_name_says_nothing() {
        let both = ["Server Stable false", "Plain Stable false"];
        assert_eq!(labels("sse::counted", Kind::Test), both);
        let path = "sse::on_rich::counted::on_linux7::x";
        assert_eq!(labels(path, Kind::Test), ["Rich Unstable true"]);
        assert_eq!(labels("sse::outside::x", Kind::Test), ["outside"]);
    }

    #[test]
    fn a_misspelt_placement_is_refused() {
        let folder = crate::toolchain::workspace().join("integration/tests/kvm");
        check_modules(&folder, "timer::on_server::bridged::x").unwrap();
        let error = check_modules(&folder, "timer::on_server::bridge::x").unwrap_err();
        assert!(error.to_string().contains("`bridge`"), "{error}");
    }

    #[test]
    fn benchmarks_run_by_both_clocks() {
        let both = ["Server Stable true", "Server Stable false"];
        assert_eq!(labels("events::x", Kind::Bench), both);
        assert_eq!(labels("events::wall_clock::x", Kind::Bench), both[1..]);
    }
}
