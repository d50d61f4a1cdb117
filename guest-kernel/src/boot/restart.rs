//! Starting afresh with no reset, as a crash kernel does. The SBI keeps all that it was told.

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use crate::hart::Hart;
use crate::trap::assembly;

/// Not in the BSS, which the start clears.
#[unsafe(link_section = ".data")]
static RESTARTED: AtomicBool = AtomicBool::new(false);

assembly!("restart.S", RESTARTED = sym RESTARTED,);

unsafe extern "C" {
    fn start_again(hart: usize) -> !;
}

pub fn has_restarted() -> bool {
    RESTARTED.load(Relaxed)
}

/// Forgets everything, and boots on this hart.
///
/// # Safety
/// Every other hart must be stopped.
pub unsafe fn restart() -> ! {
    // SAFETY: nothing else runs, and nothing of the present state is used again.
    unsafe { start_again(Hart::this().id()) }
}
