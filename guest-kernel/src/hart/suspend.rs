//! Suspending a hart.

use sbi_spec::hsm::suspend_type::{NON_RETENTIVE, RETENTIVE};
use sbi_spec::hsm::{EID_HSM, HART_SUSPEND};
use vsbi::abi::SbiResult;

use crate::preempt::IrqGuard;
use crate::trap::assembly;
use crate::{sbi, sched, sse};

assembly!(
    "suspend.S",
    NON_RETENTIVE = const NON_RETENTIVE,
    HART_SUSPEND = const HART_SUSPEND,
    EID_HSM = const EID_HSM,
);

unsafe extern "C" {
    fn hart_suspend_deeply() -> isize;
}

/// Suspends this hart as deeply as it can, until its next interrupt: at the latest, the end of the
/// caller's time slice. Events are masked meanwhile, because a hart that wakes from deep sleep has
/// no trap vector for a handler to rely on. They stay pending, and run before this returns.
pub fn suspend() -> SbiResult<()> {
    let irq = IrqGuard::new();
    sse::mask();
    let result = super::resting(|| {
        // SAFETY: it preserves what a function must, and the rest is set up again at once.
        if unsafe { hart_suspend_deeply() } == 0 {
            super::set_up(&irq);
            sched::with_current(|task| crate::mm::paging::switch_to(task.space()));
            // An IPI may not have outlived the sleep.
            sched::kicked();
            return Ok(());
        }
        // KVM offers only this kind.
        // SAFETY: a retentive suspend takes no address, and returns like any call.
        unsafe { sbi::call(EID_HSM, HART_SUSPEND, [RETENTIVE as usize]) }.map(drop)
    });
    sse::unmask();
    result
}
