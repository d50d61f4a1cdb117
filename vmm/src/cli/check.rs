//! `hartbreak check`: what this host can do, what each lack costs, and how to fix it.

use std::fmt::Display;
use std::time::Duration;

use vm_memory::{Bytes, GuestAddress};

use crate::arch::layout::{PAGE_SIZE, RAM_BASE};
use crate::kvm::{self, Exit, KvmVm, RegId};
use crate::machine::Result;
use crate::memory::GuestRam;
use crate::vcpu::pmu::probe_perf;

/// `lui a7, 0x8000; ecall`: a call in the experimental range, which KVM leaves to us.
const PROGRAM: [u32; 2] = [0x0800_08b7, 0x0000_0073];
/// A host that has not run two instructions by then never will.
const TIMEOUT: Duration = Duration::from_secs(20);

/// The report, and whether the host can run a VM at all.
pub fn check() -> (String, bool) {
    let (sender, receiver) = std::sync::mpsc::channel();
    std::thread::spawn(move || drop(sender.send(try_kvm().map_err(|error| error.to_string()))));
    let tried = receiver
        .recv_timeout(TIMEOUT)
        .unwrap_or_else(|_| Err(broken("hung")));
    match tried {
        Ok(findings) => (findings.concat(), true),
        Err(error) => (lack("KVM", error, "No VM can run here."), false),
    }
}

/// Some boards offer `/dev/kvm` and then fail, so only a guest that has run is proof.
fn try_kvm() -> Result<Vec<String>> {
    let kvm = kvm::open()?;
    let ram = GuestRam::new(RAM_BASE, PAGE_SIZE)?;
    ram.memory
        .write_obj(PROGRAM, GuestAddress(RAM_BASE))
        .map_err(|_| broken("could not be loaded"))?;
    let (vm, mut vcpus) = KvmVm::new(&kvm, &ram, 1, &[], false)?;
    vcpus[0].set(RegId::PC, RAM_BASE)?;
    match vcpus[0].run()? {
        Exit::Sbi => Ok(findings(&vm, kvm.get_max_vcpus(), kvm::bridge::status()?)),
        exit => Err(broken(&format!("ended with {exit:?}")).into()),
    }
}

fn broken(how: &str) -> String {
    format!(
        "cannot run a guest: a test guest {how}; see `dmesg`, and try a newer kernel or firmware"
    )
}

fn findings(vm: &KvmVm, most_harts: usize, bridge: (&str, bool)) -> Vec<String> {
    let has = |name: &str| {
        vm.platform
            .isa
            .iter()
            .any(|known| known.eq_ignore_ascii_case(name))
    };
    let hardware = "Fix: hardware that has it, with firmware whose device tree says so.";
    let aia = match vm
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
    let sscofpmf = match vm.has_kvm_pmu && !has("Sscofpmf") {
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
                vm.platform.mmu_type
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
        match bridge {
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
