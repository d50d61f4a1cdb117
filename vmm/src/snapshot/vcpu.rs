//! Saving a paused hart, and putting it back on a new vCPU.
//!
//! KVM hides three things from its register interface: a start that it has yet to carry out, the
//! timer of a guest without Sstc, and the wake-up that goes with an IPI. The first is made to happen
//! before saving. The other two the guest itself is made to ask for again, and likewise for the
//! snapshot page of KVM's own PMU.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use vsbi::abi::pmu;
use vsbi::platform::Memory;

use super::dump::Registers;
use super::{Error, HartState};
use crate::arch::layout::MARKER_PAGE;
use crate::kvm::{self, Exit, KvmVcpu, RegId, extensions};
use crate::machine::cannot;
use crate::sys::signals::ThreadId;
use crate::sys::sync::thread_usage;
use crate::vcpu::{Vcpu, sbi};

type Result<T, E = Box<dyn std::error::Error + Send + Sync>> = std::result::Result<T, E>;

/// In `sip`.
const SSIP: u64 = 1 << 1;
const NEVER: u64 = u64::MAX;

/// Where in [`MARKER_PAGE`] the replay stands, clear of KVM's steal-time record.
pub const REPLAY_ADDRESS: u64 = MARKER_PAGE + 0x800;
/// `csrs sip, a2`, `ecall`, and `sb zero, (zero)` to come back to us.
pub const REPLAY_CODE: [u32; 3] = [0x1446_2073, 0x0000_0073, 0x0000_0023];

/// Every hart must be paused, so that none starts this one meanwhile.
pub fn save(vcpu: &mut Vcpu) -> Result<HartState> {
    if vcpu.may_be_starting() {
        finish_start(vcpu.registers.sync_regs()?)?;
        vcpu.resync_hsm()?;
    }
    if vcpu.kvm_pmu.in_use != 0 {
        return Err(format!("hart {} is using a counter of KVM's own PMU, which cannot be saved; try again when the guest's perf has ended", vcpu.index).into());
    }
    let kvm = vcpu.registers.sync_regs()?;
    Ok(HartState {
        kvm_pmu_snapshot_page: vcpu.kvm_pmu.snapshot_page,
        stopped: kvm.is_stopped()?,
        registers: kvm.save()?,
        timer: kvm.get(RegId::TIMER_COMPARE)?,
        ipi: kvm.get(RegId::SIP)? & SSIP != 0,
        used_bridge: vcpu.used_bridge,
        pmu: vcpu.pmu.save(),
    })
}

/// For a paused hart whose vCPU has not run. [`REPLAY_CODE`] must be in place, and the guest's
/// time set.
pub fn restore(vcpu: &mut Vcpu, state: &HartState, has_sstc: bool) -> Result<()> {
    if state.used_bridge && !vcpu.shared.is_bridged() {
        return Err(Error::NoBridge.into());
    }
    vcpu.used_bridge = state.used_bridge;
    let ram = &vcpu.shared.ram;
    let restored = vcpu.pmu.restore(&state.pmu, &mut vcpu.counters, ram);
    restored.map_err(Error::from)?;

    // KVM would complain of any other address in the host's log.
    let is_record = |at: u64| {
        matches!(at, u64::MAX | MARKER_PAGE) || at.is_multiple_of(64) && ram.contains(at, 64)
    };
    let registers = || (state.registers.iter()).map(|(&id, words)| (RegId(id), &words[..]));
    let is_sound = |(id, words): (RegId, &[u64])| {
        id.is_state() && (id != RegId::STEAL_TIME_PAGE || words.iter().copied().all(is_record))
    };
    if !registers().all(is_sound) {
        let what = "a hart has a register that no guest can set".into();
        return Err(Error::Damaged(what).into());
    }

    let kvm = vcpu.registers.sync_regs()?;
    let write = |kvm: &KvmVcpu, early| {
        let due = registers().filter(|(id, _)| id.is_fixed_by_running() == early);
        // It is always 0 on RV64, and in Linux 7 writing it clears the steal-time page.
        let mut due = due.filter(|&(id, _)| id != RegId::STEAL_TIME_HIGH);
        due.try_for_each(|(id, words)| {
            kvm.set_words(id, &mut words.to_vec())
                .map_err(|_| Error::Unfit(format!("KVM refuses the guest's {}", id.describe())))
        })
    };
    write(kvm, true)?;
    vcpu.kvm_pmu.snapshot_page = state.kvm_pmu_snapshot_page;
    if let Some(page) = state.kvm_pmu_snapshot_page {
        let function = pmu::Function::SetSnapshot as u64;
        if replay(kvm, [pmu::EID, function, page], 0)? != 0 {
            let what = format!("KVM refuses the guest's PMU snapshot page at {page:#x}");
            return Err(Error::Unfit(what).into());
        }
    }
    let timer = (!has_sstc && state.timer != NEVER).then_some(state.timer);
    if !state.stopped && (state.ipi || timer.is_some()) {
        let extension = match timer {
            None => sbi::BASE,
            Some(_) if extensions::offers_sbi(kvm, "time") => sbi::TIME,
            Some(_) => sbi::LEGACY_SET_TIMER,
        };
        let sip = if state.ipi { SSIP } else { 0 };
        replay(kvm, [extension, 0, timer.unwrap_or(0)], sip)?;
    }
    write(kvm, false)?;
    kvm.set(RegId::TIMER_COMPARE, state.timer)?;
    kvm.set_stopped(state.stopped)?;
    vcpu.assume_stopped(state.stopped);
    vcpu.shared.sse.set_stopped(vcpu.index, state.stopped);
    Ok(())
}

pub fn dump(vcpu: &mut Vcpu) -> Result<Registers, kvm::Error> {
    let vcpu = vcpu.registers.sync_regs()?;
    let all = vcpu.save()?;
    let get = |id: RegId| all.get(&id.0).and_then(|words| words.first().copied());
    let word = |id| get(id).unwrap_or(0);
    let first = RegId::SSTATUS.0;
    let mut csrs = std::array::from_fn(|index| word(RegId(first + index as u64)));
    // They follow in KVM's order, and the last is not among the saved.
    csrs[7] = vcpu.get(RegId::SIP)?;
    Ok(Registers {
        general: std::array::from_fn(|index| word(RegId::core(index as u64))),
        float: get(RegId::FCSR).map(|fcsr| {
            std::array::from_fn(|index| match index {
                32 => fcsr,
                _ => word(RegId::float(index as u64)),
            })
        }),
        stopped: vcpu.is_stopped()?,
        mode: word(RegId::MODE),
        csrs,
        satp: word(RegId::SATP),
    })
}

/// Has a vCPU that is as at power-on set these bits of `sip` and make a call. Returns its error code.
fn replay(
    vcpu: &mut KvmVcpu,
    [extension, function, a0]: [u64; 3],
    sip: u64,
) -> Result<u64, kvm::Error> {
    vcpu.set_stopped(false)?;
    vcpu.set(RegId::PC, REPLAY_ADDRESS)?;
    vcpu.set(RegId::A0, a0)?;
    vcpu.set(RegId::A1, 0)?;
    vcpu.set(RegId::core(12), sip)?;
    vcpu.set(RegId::A6, function)?;
    vcpu.set(RegId::A7, extension)?;
    match run_through_signals(vcpu)? {
        Exit::Mmio => vcpu.finish_instruction().and_then(|()| vcpu.get(RegId::A0)),
        exit => Err(kvm::Error::Call(
            "repeat a restored hart's SBI call",
            std::io::Error::other(format!("unexpected exit {exit:?}")),
        )),
    }
}

fn run_through_signals(vcpu: &mut KvmVcpu) -> Result<Exit, kvm::Error> {
    loop {
        match run_afresh(vcpu)? {
            Exit::Interrupted => {}
            exit => return Ok(exit),
        }
    }
}

/// Forgets earlier kicks. That loses nothing: the loop looks for requests after all posted work.
fn run_afresh(vcpu: &mut KvmVcpu) -> Result<Exit, kvm::Error> {
    vcpu.immediate_exit().store(0, Ordering::SeqCst);
    vcpu.run()
}

/// Has KVM carry out the reset of a `hart_start`, if one is due, without running an instruction.
///
/// A stopped vCPU goes to sleep in `KVM_RUN`, and attends to a reset when a signal wakes it. A
/// signal that comes before the sleep ends the call too early, so we try until it has slept.
fn finish_start(vcpu: &mut KvmVcpu) -> Result<()> {
    let (thread, done) = (ThreadId::current(), AtomicBool::new(false));
    let kick = || {
        while !done.load(Ordering::SeqCst) {
            std::thread::sleep(Duration::from_millis(1));
            thread.kick();
        }
    };
    std::thread::scope(|scope| {
        let kicker = std::thread::Builder::new().spawn_scoped(scope, kick);
        kicker.map_err(cannot("start a thread"))?;
        let result = sleep_once(vcpu);
        done.store(true, Ordering::SeqCst);
        Ok(result?)
    })
}

fn sleep_once(vcpu: &mut KvmVcpu) -> Result<(), kvm::Error> {
    vcpu.set_stopped(true)?;
    let before = thread_usage().ru_nvcsw;
    while thread_usage().ru_nvcsw == before {
        run_afresh(vcpu)?;
    }
    vcpu.set_stopped(false)
}
