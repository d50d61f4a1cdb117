//! The error sources through which the guest is told of memory errors.
//!
//! All of their state is in guest RAM, so a snapshot carries it. Their page is not touched until
//! the first report.

use std::sync::atomic::Ordering;

use vm_fdt::FdtWriter;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryError, GuestMemoryMmap};
use vsbi::abi::ras::{self, BLOCK, MemoryError, READ_ACK, STATUS_ADDRESS, UNREAD};
use vsbi::abi::sse::EventId;

use crate::arch::layout::{PAGE_SIZE, RAM_BASE, ras_base};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0:#x} is not in RAM; give a guest physical address from {RAM_BASE:#x} to {1:#x}")]
    NotRam(u64, u64),
    #[error(
        "the guest has not acknowledged the last report for {0}, which stays as it is; try again when its handler has run"
    )]
    Unread(EventId),
    #[error("cannot write the report: {0}")]
    Memory(#[from] GuestMemoryError),
}

/// Leaves a report for the handler of the event that is returned, which the caller raises.
pub fn report(memory: &GuestMemoryMmap, error: MemoryError, local: bool) -> Result<EventId, Error> {
    let (last, event) = (memory.last_addr().0, error.event(local));
    if !memory.address_in_range(GuestAddress(error.address)) {
        return Err(Error::NotRam(error.address, last));
    }
    let source = ras_base(last + 1) + ras::source_offset(event).expect("a RAS event");
    let at = |offset| GuestAddress(source + offset);
    if memory.load::<u64>(at(READ_ACK), Ordering::Acquire)? & UNREAD != 0 {
        return Err(Error::Unread(event));
    }
    // A guest that polls goes by the block's first byte, so that comes last.
    let [status, rest @ ..] = error.encode();
    memory.write_slice(&rest, at(BLOCK + 1))?;
    memory.store(source + BLOCK, at(STATUS_ADDRESS), Ordering::Relaxed)?;
    memory.store(UNREAD, at(READ_ACK), Ordering::Relaxed)?;
    memory.store(status, at(BLOCK), Ordering::Release)?;
    Ok(event)
}

/// The properties of the sources' node in the device tree.
pub fn describe(fdt: &mut FdtWriter, base: u64) -> Result<(), vm_fdt::Error> {
    fdt.property_string("compatible", ras::COMPATIBLE)?;
    fdt.property_array_u64("reg", &[base, PAGE_SIZE])?;
    fdt.property_null("no-map")?;
    fdt.property_array_u32("sse-events", &ras::EVENTS.map(|event| event.0))?;
    fdt.property_u32("source-size", ras::SOURCE_SIZE)?;
    fdt.property_u64("read-ack-preserve", !UNREAD)?;
    fdt.property_u64("read-ack-write", 0)
}

#[cfg(test)]
mod tests {
    use vsbi::abi::ras::Severity;

    use super::*;

    /// The offsets are those of Linux's `acpi_hest_generic_status`, `acpi_hest_generic_data_v300`
    /// and `cper_sec_mem_err`, one after the other.
    #[test]
    fn a_report_has_the_standard_layout_and_stays_until_it_is_acknowledged() {
        let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(RAM_BASE), 0x4000)]).unwrap();
        let error = |address| MemoryError {
            address,
            severity: Severity::Fatal,
        };
        let source = RAM_BASE + 0x3100;
        let block = || memory.read_obj::<u64>(GuestAddress(source)).unwrap();
        let word = |at| memory.read_obj::<u32>(GuestAddress(block() + at)).unwrap();

        assert_eq!(
            report(&memory, error(0x8000_1234), false).unwrap(),
            EventId::GLOBAL_HIGH_RAS
        );
        assert!(matches!(
            report(&memory, error(RAM_BASE), false),
            Err(Error::Unread(_))
        ));
        assert_eq!([0, 4, 8, 12, 16].map(word), [0x11, 0, 0, 152, 1]);
        assert_eq!(
            [20, 24, 36, 40, 44].map(word),
            [0xa5bc_1114, 0x4ede_6f64, 1, 0x0100_0300, 80]
        );
        assert_eq!(
            [92, 108, 116, 164].map(word),
            [0x4006, 0x8000_1234, 0xffff_f000, 3]
        );

        memory.write_obj(0_u64, GuestAddress(source + 8)).unwrap();
        report(&memory, error(RAM_BASE), false).unwrap();
        assert_eq!(word(108), 0x8000_0000);
        assert!(matches!(
            report(&memory, error(RAM_BASE + 0x4000), true),
            Err(Error::NotRam(..))
        ));
    }
}
