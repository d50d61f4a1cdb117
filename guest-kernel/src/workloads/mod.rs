//! What the kernel does once it is up. The command line chooses.

mod bench;
mod demo;
mod options;
mod ras;
mod selftest;
mod shares;
mod simple;
mod stress;
mod takeover;

use alloc::format;
use alloc::string::String;
use core::time::Duration;

use vsbi::abi;
use vsbi::abi::sse::{ALIAS_EID, EID};

use crate::boot::machine;
use crate::console::println;
use crate::hart::{Hart, Topology};
use crate::percpu::isa;
use crate::{power, sched, sse};
use options::Options;

/// Why a workload failed, for the console.
pub struct Failure(String);

type Result<T = ()> = core::result::Result<T, Failure>;

impl From<String> for Failure {
    fn from(message: String) -> Self {
        Self(message)
    }
}

impl From<abi::Error> for Failure {
    #[track_caller]
    fn from(error: abi::Error) -> Self {
        let place = core::panic::Location::caller();
        Self(format!("the SBI answered {error} at {place}"))
    }
}

/// Fails the workload unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err(alloc::format!($($message)+).into());
        }
    };
}
use ensure;

struct Workload {
    name: &'static str,
    /// The names of its options, with spaces between them.
    options: &'static str,
    run: fn(&Options) -> Result,
}

const fn workload(
    name: &'static str,
    options: &'static str,
    run: fn(&Options) -> Result,
) -> Workload {
    Workload { name, options, run }
}

/// The first is the default.
const WORKLOADS: &[Workload] = &[
    workload("hello", "", simple::hello),
    workload("idle", "quiet", simple::idle),
    workload("demo", "rate ms seconds", demo::run),
    workload("selftest", "only injections", selftest::run),
    workload(
        "stress",
        "ops repairs ms seconds storm hotplug",
        stress::run,
    ),
    workload("shares", "ms seconds", shares::run),
    workload("profile", "rate ms seconds", shares::profile),
    workload("hang", "watchdog", demo::hang),
    workload("ras", "", ras::run),
    workload("panic", "handler", simple::panic),
    workload("takeover", "host", takeover::run),
    workload("bench-percpu", "", bench::percpu::run),
    workload("bench-pipes", "groups loops", bench::pipes::run),
    workload("bench-sampling", "rate ms seconds", bench::sampling::run),
];

const COMMON_OPTIONS: &str = "transport without";

/// The first task.
#[inline(never)]
pub fn main() {
    let machine = machine();
    let (harts, memory) = (machine.harts.len(), machine.memory >> 20);
    let plural = if harts == 1 { "" } else { "s" };
    println!("Hartbreak built-in guest: {harts} hart{plural}, {memory} MiB");
    let result = run(&Options::new(&machine.command_line));
    if let Err(Failure(message)) = &result
        && !message.is_empty()
    {
        println!("error: {message}");
    }
    power::off(result.is_ok());
}

fn run(options: &Options) -> Result {
    let workload = choose(options)?;
    apply_common(options)?;

    let topology = Topology::lock();
    sse::hart_arrives(&topology)?;
    let boot_hart = Hart::this();
    topology.bring_online(Hart::all().filter(|&hart| hart != boot_hart))?;
    drop(topology);
    // Firmware boots on any hart. From here on, runs are alike.
    sched::run_on(Hart::online_from(0), || (workload.run)(options))
}

fn choose(options: &Options) -> Result<&'static Workload> {
    let named = |(word, _)| WORKLOADS.iter().find(|workload| workload.name == word);
    let chosen = options.words().find_map(named);
    let workload = chosen.unwrap_or(&WORKLOADS[0]);
    let known = format!("{} {COMMON_OPTIONS}", workload.options);
    let is_known =
        |word| word == workload.name || known.split_ascii_whitespace().any(|name| name == word);
    let Some((word, _)) = options.words().find(|(word, _)| !is_known(*word)) else {
        return Ok(workload);
    };
    let word = word.escape_debug();
    Err(Failure(match chosen {
        Some(Workload { name, .. }) => {
            format!("{name} has no option `{word}`. It has: {}", known.trim())
        }
        None => {
            let names: String = WORKLOADS.iter().flat_map(|each| [" ", each.name]).collect();
            format!("there is no workload `{word}`. There are:{names}")
        }
    }))
}

fn apply_common(options: &Options) -> Result {
    let transport = options.text("transport");
    sse::choose_transport(match transport {
        None => &[EID, ALIAS_EID],
        Some("standard") => &[EID],
        Some("alias") => &[ALIAS_EID],
        Some(other) => return Err(format!("transport={other}: use standard or alias").into()),
    });
    if let Some(name) = transport {
        ensure!(
            sse::transport().is_some(),
            "SSE is not offered under its {name} ID"
        );
    }

    for name in options
        .text("without")
        .iter()
        .flat_map(|list| list.split(','))
    {
        let known = isa::NAMES.iter().find(|(_, known)| *known == name);
        isa::forbid(
            known
                .ok_or(format!("without={name}: use zabha, zacas or both"))?
                .0,
        );
    }
    Ok(())
}

fn require_sse() -> Result {
    ensure!(
        sse::transport().is_some(),
        "this workload needs SSE: run it under Hartbreak, or on OpenSBI 1.7 or later"
    );
    Ok(())
}

fn sleep_for_ever() -> ! {
    loop {
        sched::sleep(Duration::MAX);
    }
}

/// Runs exactly twice that many instructions, in the caller's own code.
#[inline(always)]
fn spin(rounds: usize) {
    // SAFETY: it only counts a register down.
    unsafe {
        core::arch::asm!("1: addi {0}, {0}, -1", "bnez {0}, 1b", inout(reg) rounds => _, options(nostack));
    }
}
