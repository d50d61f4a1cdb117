//! The two ways out: an orderly power-off, and a panic.

use core::panic::PanicInfo;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use sbi_spec::srst::{RESET_REASON_NO_REASON, RESET_REASON_SYSTEM_FAILURE};

use crate::console::{Console, println};
use crate::hart::{self, Hart, Topology};
use crate::{debug, sbi, sse};

/// Masks events on every hart, so that no handler is cut off, and powers off.
pub fn off(success: bool) -> ! {
    let topology = Topology::lock();
    topology.on_each(sse::mask);
    halt(success)
}

fn halt(success: bool) -> ! {
    sbi::shut_down(match success {
        true => RESET_REASON_NO_REASON,
        false => RESET_REASON_SYSTEM_FAILURE,
    });
    loop {
        hart::wait_for_interrupt();
    }
}

#[panic_handler]
fn panic(info: &PanicInfo) -> ! {
    static PANICKED: AtomicBool = AtomicBool::new(false);

    // Other harts may be past asking, so only this one is masked.
    sse::mask();
    let _console = Console::hold();
    if !PANICKED.swap(true, Relaxed) {
        println!("panic on {}: {}", Hart::this(), info.message());
        if let Some(place) = info.location() {
            println!("  at {place}");
        }
        debug::print_chain(debug::CallChain::here());
    }
    halt(false)
}
