//! Keeps a vCPU's thread on one CPU from a write of its CSRs until the guest has run.
//!
//! From Linux 7.1 (commit 1323a5cfe52c), `vcpu_load` skips the CSRs on the CPU of the guest's last
//! exit, unless they were written since the last load. A load on another CPU counts too. So a thread
//! that is loaded there, and comes back before it has entered the guest, loses the write.
//!
//! Pinning for each write would double the cost of an event, so a pin is held for [`PERIOD`] and
//! then reviewed. Right after a write any CPU will do, as the next load is a full one.

use std::io;
use std::time::{Duration, Instant};

use kvm_bindings::KVM_MP_STATE_STOPPED;
use kvm_ioctls::VcpuFd;
use rustix::process::getpid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::stats::Statistic;
use super::{RegId, ioctls};
use crate::sys::signals::Signal;
use crate::sys::sync::thread_usage;
use crate::sys::timer::SignalTimer;

const PERIOD: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct CpuPin {
    held: Option<Held>,
    /// Ends `KVM_RUN` for the review.
    timer: Option<SignalTimer>,
    exits: Option<Statistic>,
}

/// Dropping it gives the thread its affinity back.
struct Held {
    cpu: CpuSet,
    /// The affinity that the thread had, and the main thread's at that time.
    allowed: CpuSet,
    process: CpuSet,
    preemptions: i64,
    review_at: Instant,
    /// The guest is known to have run since the last write.
    has_run: bool,
    /// Its count of exits at the first review since that write.
    exits: Option<u64>,
}

impl CpuPin {
    /// `written` says that a CSR has been written since the last run.
    pub fn before_run(&mut self, vcpu: &VcpuFd, written: bool) -> io::Result<()> {
        let Some(held) = &mut self.held else {
            return if written { self.pin() } else { Ok(()) };
        };
        let is_due = held.cpu != held.allowed && held.review_at <= Instant::now();
        if (written || !held.has_run) && sched_getaffinity(None)? != held.cpu {
            // Another program has moved the thread. Any write makes the next load a full one.
            let mut value = [0];
            ioctls::move_register(vcpu, RegId::SSCRATCH, &mut value, false)?;
            ioctls::move_register(vcpu, RegId::SSCRATCH, &mut value, true)?;
            return self.pin();
        }
        match (written, is_due) {
            (true, true) => return self.pin(),
            (true, false) => (held.has_run, held.exits) = (false, None),
            (false, true) => return self.review(vcpu),
            (false, false) => {}
        }
        Ok(())
    }

    /// Call it when `KVM_RUN` has ended with an exit of the guest's, rather than by a signal.
    pub fn note_guest_exit(&mut self) {
        if let Some(held) = &mut self.held {
            held.has_run = true;
        }
    }

    fn pin(&mut self) -> io::Result<()> {
        let before = self.held.take().map(|held| held.preemptions);
        if before.is_some_and(|before| before != thread_usage().ru_nivcsw) {
            // The CPU is contended, and the scheduler gives a thread that wakes up an idle one.
            std::thread::sleep(Duration::from_micros(1));
        }
        let (allowed, mut cpu) = (sched_getaffinity(None)?, CpuSet::new());
        // Not rustix's, which looks for the vDSO by a call that the sandbox forbids.
        // SAFETY: it takes no pointer.
        let current = usize::try_from(unsafe { libc::sched_getcpu() });
        let mut candidates = current.into_iter().chain(0..CpuSet::MAX_CPU);
        cpu.set(candidates.find(|&cpu| allowed.is_set(cpu)).unwrap_or(0));
        self.held = Some(Held {
            cpu,
            allowed,
            process: sched_getaffinity(Some(getpid()))?,
            preemptions: thread_usage().ru_nivcsw,
            review_at: Instant::now() + PERIOD,
            has_run: false,
            exits: None,
        });
        if cpu == allowed {
            return Ok(());
        }
        sched_setaffinity(None, &cpu)?;
        self.schedule_review()
    }

    fn schedule_review(&mut self) -> io::Result<()> {
        let timer = match &mut self.timer {
            Some(timer) => timer,
            none => none.insert(SignalTimer::new(Signal::Kick)?),
        };
        timer.set(PERIOD, Duration::ZERO)
    }

    /// Lets go once the guest has run. A stopped hart is reset before it runs again.
    fn review(&mut self, vcpu: &VcpuFd) -> io::Result<()> {
        let exits = match &mut self.exits {
            Some(exits) => exits.get()?,
            none => (none.insert(Statistic::find(ioctls::statistics(vcpu)?, "exits")?)).get()?,
        };
        let is_stopped = vcpu.get_mp_state()?.mp_state == KVM_MP_STATE_STOPPED;
        self.held.take_if(|held| {
            held.review_at = Instant::now() + PERIOD;
            held.has_run || is_stopped || *held.exits.get_or_insert(exits) != exits
        });
        match self.held {
            Some(_) => self.schedule_review(),
            None => Ok(()),
        }
    }
}

impl Drop for Held {
    /// An affinity that another program has set meanwhile stays, for the thread or for them all.
    fn drop(&mut self) {
        let process = sched_getaffinity(Some(getpid()));
        let all_moved_here = process != Ok(self.process) && process == Ok(self.cpu);
        if self.cpu != self.allowed && sched_getaffinity(None) == Ok(self.cpu) && !all_moved_here {
            // It fails only if a cpuset has taken all of those CPUs away.
            let _ = sched_setaffinity(None, &self.allowed);
        }
    }
}
