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

use super::signals::ThreadId;
use super::{Hart, sbi};
use crate::layout::MARKER_PAGE;
use crate::snapshot::{self, HartState};
use crate::vm::Error;
use crate::vm::kvm::{self, Exit, RegId, Vcpu, extensions};

/// In `sip`.
const SSIP: u64 = 1 << 1;
const NEVER: u64 = u64::MAX;

/// Where in [`MARKER_PAGE`] the replay stands, clear of KVM's steal-time record.
pub const REPLAY_OFFSET: usize = 0x800;
/// `csrs sip, a2`, `ecall`, and `sb zero, (zero)` to come back to us.
pub const REPLAY_CODE: [u32; 3] = [0x1446_2073, 0x0000_0073, 0x0000_0023];

impl Hart {
    /// Every hart must be paused, so that none starts this one meanwhile.
    pub fn save(&mut self) -> Result<HartState, Error> {
        if self.presence.may_be_starting() {
            finish_start(self.registers.settled()?)?;
            self.presence.expire();
            self.look_for_stop()?;
        }
        if self.kvm_pmu.in_use != 0 {
            return Err(Error::CounterInUse(self.index));
        }
        let vcpu = self.registers.settled()?;
        Ok(HartState {
            kvm_pmu_snapshot_page: self.kvm_pmu.snapshot_page,
            stopped: vcpu.is_stopped()?,
            registers: vcpu.save()?,
            timer: vcpu.get(RegId::TIMER_COMPARE)?,
            ipi: vcpu.get(RegId::SIP)? & SSIP != 0,
            used_bridge: self.used_bridge,
            pmu: self.pmu.save(),
        })
    }

    /// For a paused hart whose vCPU has not run. [`REPLAY_CODE`] must be in place, and the guest's
    /// time set.
    pub fn restore(&mut self, state: &HartState, has_sstc: bool) -> Result<(), Error> {
        if state.used_bridge && !self.shared.is_bridged() {
            return Err(snapshot::Error::NoBridge.into());
        }
        self.used_bridge = state.used_bridge;
        let ram = &self.shared.ram;
        let restored = self.pmu.restore(&state.pmu, &mut self.counters, ram);
        restored.map_err(snapshot::Error::from)?;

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
            return Err(snapshot::Error::Damaged(what).into());
        }

        let vcpu = self.registers.settled()?;
        let write = |vcpu: &Vcpu, early| {
            let mut due = registers().filter(|(id, _)| id.is_fixed_by_running() == early);
            due.try_for_each(|(id, words)| {
                vcpu.set_words(id, words).map_err(|_| {
                    snapshot::Error::Unfit(format!("KVM refuses the guest's {}", id.describe()))
                })
            })
        };
        write(vcpu, true)?;
        self.kvm_pmu.snapshot_page = state.kvm_pmu_snapshot_page;
        if let Some(page) = state.kvm_pmu_snapshot_page {
            let function = pmu::Function::SetSnapshot as u64;
            if replay(vcpu, [pmu::EID, function, page], 0)? != 0 {
                let what = format!("KVM refuses the guest's PMU snapshot page at {page:#x}");
                return Err(snapshot::Error::Unfit(what).into());
            }
        }
        let timer = (!has_sstc && state.timer != NEVER).then_some(state.timer);
        if !state.stopped && (state.ipi || timer.is_some()) {
            let extension = match timer {
                None => sbi::BASE,
                Some(_) if extensions::offers_sbi_timer(vcpu) => sbi::TIME,
                Some(_) => sbi::LEGACY_SET_TIMER,
            };
            let sip = if state.ipi { SSIP } else { 0 };
            replay(vcpu, [extension, 0, timer.unwrap_or(0)], sip)?;
        }
        write(vcpu, false)?;
        vcpu.set(RegId::TIMER_COMPARE, state.timer)?;
        vcpu.set_stopped(state.stopped)?;
        self.presence.assume(state.stopped);
        self.shared.sse.set_stopped(self.index, state.stopped);
        Ok(())
    }
}

/// Has a vCPU that is as at power-on set these bits of `sip` and make a call. Returns its error code.
fn replay(
    vcpu: &mut Vcpu,
    [extension, function, a0]: [u64; 3],
    sip: u64,
) -> Result<u64, kvm::Error> {
    vcpu.set_stopped(false)?;
    vcpu.set(RegId::PC, MARKER_PAGE + REPLAY_OFFSET as u64)?;
    vcpu.set(RegId::A0, a0)?;
    vcpu.set(RegId::A1, 0)?;
    vcpu.set(RegId::core(12), sip)?;
    vcpu.set(RegId::A6, function)?;
    vcpu.set(RegId::A7, extension)?;
    match run_through_signals(vcpu)? {
        Exit::Access => vcpu.finish_instruction().and_then(|()| vcpu.get(RegId::A0)),
        exit => Err(kvm::Error::Call(
            "repeat a restored hart's SBI call",
            std::io::Error::other(format!("unexpected exit {exit:?}")),
        )),
    }
}

fn run_through_signals(vcpu: &mut Vcpu) -> Result<Exit, kvm::Error> {
    loop {
        match run_afresh(vcpu)? {
            Exit::Interrupted => {}
            exit => return Ok(exit),
        }
    }
}

/// Forgets earlier kicks. That loses nothing: the hart looks at its doorbell after every request.
fn run_afresh(vcpu: &mut Vcpu) -> Result<Exit, kvm::Error> {
    vcpu.immediate_exit().store(0, Ordering::SeqCst);
    vcpu.run(None)
}

/// Has KVM carry out the reset of a `hart_start`, if one is due, without running an instruction.
///
/// A stopped vCPU goes to sleep in `KVM_RUN`, and attends to a reset when a signal wakes it. A
/// signal that comes before the sleep ends the call too early, so we try until it has slept.
fn finish_start(vcpu: &mut Vcpu) -> Result<(), Error> {
    let (thread, done) = (ThreadId::current(), AtomicBool::new(false));
    let kick = || {
        while !done.load(Ordering::SeqCst) {
            std::thread::sleep(Duration::from_millis(1));
            thread.kick();
        }
    };
    std::thread::scope(|scope| {
        let kicker = std::thread::Builder::new().spawn_scoped(scope, kick);
        kicker.map_err(|error| Error::Host("start a thread", error))?;
        let result = sleep_once(vcpu);
        done.store(true, Ordering::SeqCst);
        Ok(result?)
    })
}

fn sleep_once(vcpu: &mut Vcpu) -> Result<(), kvm::Error> {
    vcpu.set_stopped(true)?;
    let before = thread_usage().ru_nvcsw;
    while thread_usage().ru_nvcsw == before {
        run_afresh(vcpu)?;
    }
    vcpu.set_stopped(false)
}

/// Among much else, how often this thread has slept and been preempted.
pub fn thread_usage() -> libc::rusage {
    // SAFETY: all zeros is a valid `rusage`, and the call only fills it in.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &raw mut usage);
        usage
    }
}
