//! Harts going offline and online.

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Acquire, Release};
use core::time::Duration;

use alloc::sync::Arc;

use sbi_spec::hsm::{EID_HSM, HART_START, HART_STOP};
use vsbi::abi::{Error, SbiResult};

use super::Hart;
use crate::preempt::IrqGuard;
use crate::sched::{self, WaitQueue};
use crate::{csr, perf, sbi, sse, time};

unsafe extern "C" {
    fn hart_start();
}

static LOCKED: AtomicBool = AtomicBool::new(false);
static UNLOCKED: WaitQueue = WaitQueue::new();

/// A sleeping lock on the set of online harts, and on what is set up on each of them.
pub struct Topology(());

impl Topology {
    pub fn lock() -> Self {
        UNLOCKED.wait_until(|| !LOCKED.swap(true, Acquire));
        Self(())
    }

    /// Runs `code` on every online hart in turn, by taking the calling task there.
    pub fn on_each(&self, mut code: impl FnMut()) {
        sched::visit(Hart::online(), &mut code);
    }

    /// Starts harts that are offline, all at once.
    pub fn bring_online(&self, harts: impl Iterator<Item = Hart> + Clone) -> SbiResult<()> {
        for hart in harts.clone() {
            let idle = Arc::as_ptr(sched::idle_task(hart));
            let arguments = [hart.id(), hart_start as *const () as usize, idle as usize];
            // SAFETY: `hart_start` expects the hart's idle task. The call fails if that is running.
            unsafe { sbi::call(EID_HSM, HART_START, arguments) }?;
        }
        let mut result = Ok(());
        for hart in harts {
            sched::poll(Duration::MAX, || sched::queue_is_open(hart));
            let arrive = || sse::hart_arrives(self).and_then(|()| perf::hart_arrives(self));
            result = result.and(sched::run_on(hart, arrive));
        }
        result
    }

    /// Moves a hart's tasks and events to others, and stops it. The last hart is refused.
    pub fn take_offline(&self, hart: Hart) -> SbiResult<()> {
        if !sched::queue_is_open(hart) || hart.next() == hart {
            return Err(Error::InvalidState);
        }
        sched::run_on(hart, || {
            perf::hart_leaves(self);
            sse::hart_leaves(self);
            sched::close_queue();
        });
        sched::poll(Duration::MAX, || sbi::hart_is_stopped(hart));
        Ok(())
    }
}

impl Drop for Topology {
    fn drop(&mut self) {
        LOCKED.store(false, Release);
        UNLOCKED.wake_all();
    }
}

/// The idle task's last act. The guard is the one that the hart inherits when it starts again.
pub fn stop(irq: IrqGuard) -> ! {
    // Their alarm would never ring here. They go back to sleep elsewhere.
    sched::wake_sleepers(time::NEVER, &irq);
    // SAFETY: the hart owns nothing more, and starts afresh on this same stack.
    let refusal = unsafe {
        csr::change!("csrw", "sie", 0);
        sbi::call(EID_HSM, HART_STOP, [])
    };
    panic!("the hart did not stop: {refusal:?}");
}
