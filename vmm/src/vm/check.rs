//! `hartbreak check`: what this host can do, what each lack costs, and how to fix it.

use std::fmt::Display;
use std::time::Duration;

use vm_memory::{Bytes, GuestAddress};

use super::Error;
use super::hart::probe_perf;
use super::instance::Instance;
use super::kvm::{self, Exit, RegId};
use super::ram::Ram;
use crate::layout::{PAGE_SIZE, RAM_BASE};

/// `lui a7, 0x8000; ecall`: a call in the experimental range, which KVM leaves to us.
const PROGRAM: [u32; 2] = [0x0800_08b7, 0x0000_0073];
/// A host that has not run two instructions by then never will.
const PATIENCE: Duration = Duration::from_secs(20);

/// The report, and whether the host can run a VM at all.
pub fn check() -> (String, bool) {
    let (sender, receiver) = std::sync::mpsc::channel();
    std::thread::spawn(move || drop(sender.send(try_kvm())));
    let tried = receiver
        .recv_timeout(PATIENCE)
        .unwrap_or_else(|_| Err(broken("hung")));
    match tried {
        Ok((instance, most_harts)) => (findings(&instance, most_harts).concat(), true),
        Err(error) => (lack("KVM", error, "No VM can run here."), false),
    }
}

/// Some boards offer `/dev/kvm` and then fail, so only a guest that has run is proof.
fn try_kvm() -> Result<(Instance, usize), Error> {
    let kvm = kvm::open()?;
    let ram = Ram::new(PAGE_SIZE).map_err(|error| Error::Memory(PAGE_SIZE, error))?;
    ram.memory
        .write_obj(PROGRAM, GuestAddress(RAM_BASE))
        .map_err(|_| broken("could not be loaded"))?;
    let (instance, mut vcpus) = Instance::new(&kvm, &ram, 1, &[], false)?;
    vcpus[0].set(RegId::PC, RAM_BASE)?;
    match vcpus[0].run(None)? {
        Exit::Sbi => Ok((instance, kvm.get_max_vcpus())),
        exit => Err(broken(&format!("ended with {exit:?}"))),
    }
}

fn broken(how: &str) -> Error {
    let cause = format!("a test guest {how}; see `dmesg`, and try a newer kernel or firmware");
    Error::Host("run a guest", std::io::Error::other(cause))
}

fn findings(instance: &Instance, most_harts: usize) -> Vec<String> {
    let has = |name: &str| {
        instance
            .platform
            .isa
            .iter()
            .any(|known| known.eq_ignore_ascii_case(name))
    };
    let hardware = "Fix: hardware that has it, with firmware whose device tree says so.";
    let aia = match instance
        .aia
        .as_ref()
        .map(|aia| aia.is_accelerated().unwrap_or(false))
    {
        Some(true) => has_it("AIA", "with the hardware's guest interrupt files"),
        Some(false) if !kvm::Aia::wakes_on_guest_files() => has_it(
            "AIA",
            "emulated by KVM, which needs Linux 6.16 to use guest interrupt files safely",
        ),
        Some(false) => has_it(
            "AIA",
            "emulated by KVM, as the hardware has no guest interrupt files",
        ),
        None => lack(
            "AIA",
            "Guests get Hartbreak's PLIC, at two more exits per device interrupt, and are not told of steal time.",
            hardware,
        ),
    };
    let extension = |name, use_, cost| match has(name) {
        true => has_it(name, use_),
        false => lack(name, cost, hardware),
    };
    let sscofpmf = match instance.has_kvm_pmu && !has("Sscofpmf") {
        true => has_it(
            "Sscofpmf",
            "counters can interrupt; without AIA, KVM hides that from guests, which sample through SSE",
        ),
        false => extension(
            "Sscofpmf",
            "counters can interrupt",
            "Counters cannot interrupt, so guests can sample only on a timer's estimate of cycles.",
        ),
    };
    let perf = match probe_perf() {
        Ok(()) => has_it("perf", "overflows come from the hardware's counters"),
        Err(why) => lack(
            "perf",
            "Guest cycles are a timer's estimate, and other hardware events are not supported.",
            &format!("Cause: {why}."),
        ),
    };
    vec![
        has_it(
            "KVM",
            format_args!(
                "a test guest ran; up to {most_harts} vCPUs, {}",
                instance.platform.mmu_type
            ),
        ),
        aia,
        extension(
            "Sstc",
            "guests set their timers without leaving the guest",
            "Setting a timer costs a guest an SBI call into KVM.",
        ),
        sscofpmf,
        perf,
        has_it(
            "alias",
            "guests that know Hartbreak's extension IDs get SSE",
        ),
        match super::bridge::status() {
            (_, true) => has_it(
                "bridge",
                "unmodified guests get standard SSE and the legacy SBI console",
            ),
            (advice, false) => lack(
                "bridge",
                "Unmodified guests get no SSE and no legacy SBI console, and each event costs more.",
                advice,
            ),
        },
    ]
}

fn has_it(name: &str, detail: impl Display) -> String {
    format!("{name:<9} yes  {detail}\n")
}

fn lack(name: &str, cost: impl Display, fix: &str) -> String {
    format!("{name:<9} no   {cost}\n{:15}{fix}\n", "")
}
