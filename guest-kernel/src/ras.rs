//! Memory errors: reading the reports that come with RAS events, and retiring the pages they name.
//!
//! A handler cannot take the heap's lock. So it only lists the page, and the heap looks at the
//! list before it hands anything out. A page that is in use is thus retired when it is freed.

use core::ops::Range;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};

use vsbi::abi::ras::{self, Block, MemoryError, Severity};
use vsbi::abi::sse::EventId;

use crate::boot::machine;
use crate::console::println;
use crate::mm::{PAGE, linker_symbol};

/// Their addresses. The free slots come last, and hold zero.
static RETIRED: [AtomicUsize; 256] = [const { AtomicUsize::new(0) }; _];

/// For the handler of any event: deals with the report that has come with it, if one has.
pub fn handle(event: EventId) {
    let Some(MemoryError { address, severity }) = take_report(event) else {
        return;
    };
    let page = address as usize / PAGE * PAGE;
    let in_image = (linker_symbol!(__image_start)..linker_symbol!(__image_end)).contains(&page);
    let outcome = match severity {
        Severity::Fatal => panic!("fatal memory error at {address:#x}"),
        Severity::Recoverable if in_image => {
            panic!("memory error at {address:#x}, in the kernel's image")
        }
        _ if in_image => "holds the kernel, and stays",
        _ if retire(page) => "retired",
        _ => panic!("memory error at {address:#x}, with too many pages retired already"),
    };
    println!("ras: {severity} memory error at {address:#x}: page {page:#x} {outcome}");
}

/// Copies the report out, and acknowledges it as a GHESv2 driver does.
fn take_report(event: EventId) -> Option<MemoryError> {
    let source = machine().error_sources? + ras::source_offset(event)? as usize;
    // SAFETY: the device tree reserves the source, which is aligned and mapped like all RAM.
    let register = |offset| unsafe { AtomicU64::from_ptr((source + offset as usize) as *mut u64) };
    let block = register(ras::STATUS_ADDRESS).load(Acquire) as *mut Block;
    if block.is_null() {
        return None;
    }
    // SAFETY: the platform points at an aligned block in the source, which starts with its status.
    let status = unsafe { AtomicU32::from_ptr(block.cast()) };
    if status.load(Acquire) == 0 {
        return None;
    }
    // SAFETY: the same block, which the platform leaves alone until the acknowledgement.
    let report = MemoryError::decode(&unsafe { block.read_volatile() });
    // All harts share a local event's source, and only one may act on a report.
    if status.swap(0, AcqRel) == 0 {
        return None;
    }
    register(ras::READ_ACK).fetch_and(!ras::UNREAD, Release);
    report
}

fn retire(page: usize) -> bool {
    let take = |slot: &AtomicUsize| slot.compare_exchange(0, page, Relaxed, Relaxed);
    RETIRED
        .iter()
        .any(|slot| take(slot).err().is_none_or(|other| other == page))
}

pub fn retired() -> impl Iterator<Item = usize> {
    RETIRED
        .iter()
        .map(|slot| slot.load(Relaxed))
        .take_while(|&page| page != 0)
}

pub fn touches_retired(block: Range<usize>) -> bool {
    retired().any(|page| page < block.end && block.start < page + PAGE)
}
