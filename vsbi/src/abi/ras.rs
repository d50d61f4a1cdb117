//! Hardware error reports, as firmware leaves them for a RAS event's handler.
//!
//! Each RAS event has a GHESv2 error source (ACPI 6.5, 18.3.2.8), whose status block holds one
//! CPER memory error section (UEFI 2.10, N.2.5). With no ACPI tables, the device tree describes
//! the sources. They lie in the guest's RAM, where all zeros means "no report, and ready for one".

use super::sse::EventId;

/// The `compatible` of their node under `/reserved-memory`.
pub const COMPATIBLE: &str = "hartbreak,ghes-v2";
/// The event of each source, in the order of the region.
pub const EVENTS: [EventId; 4] = [
    EventId::LOCAL_HIGH_RAS,
    EventId::GLOBAL_HIGH_RAS,
    EventId::LOCAL_LOW_RAS,
    EventId::GLOBAL_LOW_RAS,
];
/// The bytes that each source takes.
pub const SOURCE_SIZE: u32 = 256;
/// In a source: the 64-bit Error Status Address register, which points to the block.
pub const STATUS_ADDRESS: u64 = 0;
/// In a source: the 64-bit Read Ack register.
pub const READ_ACK: u64 = 8;
/// In a source: the Generic Error Status Block.
pub const BLOCK: u64 = 16;
/// Set in the Read Ack register until the guest has read the report. In GHESv2's terms, Read Ack
/// Preserve is all other bits, and Read Ack Write is 0.
pub const UNREAD: u64 = 1;

/// A status block with one memory error.
pub type Block = [u8; MEMORY + MEMORY_SIZE];

// The Generic Error Status Block.
const BLOCK_STATUS: usize = 0;
const DATA_LENGTH: usize = 12;
const BLOCK_SEVERITY: usize = 16;
// Its one Generic Error Data Entry.
const ENTRY: usize = 20;
const ENTRY_SEVERITY: usize = ENTRY + 16;
const REVISION: usize = ENTRY + 20;
const FLAGS: usize = ENTRY + 23;
const SECTION_LENGTH: usize = ENTRY + 24;
// That entry's Platform Memory Error section.
const MEMORY: usize = ENTRY + 72;
const ADDRESS: usize = MEMORY + 16;
const ADDRESS_MASK: usize = MEMORY + 24;
const ERROR_TYPE: usize = MEMORY + 72;
const MEMORY_SIZE: usize = 80;

/// a5bc1114-6f64-4ede-b863-3e83ed7c83b1
const PLATFORM_MEMORY: [u8; 16] =
    *b"\x14\x11\xbc\xa5\x64\x6f\xde\x4e\xb8\x63\x3e\x83\xed\x7c\x83\xb1";
const UNCORRECTABLE: u8 = 1 << 0;
const CORRECTABLE: u8 = 1 << 1;
const ONE_ENTRY: u8 = 1 << 4;
const PRIMARY: u8 = 1 << 0;
const VALID_ADDRESS: u64 = 1 << 1;
const VALID_ADDRESS_MASK: u64 = 1 << 2;
const VALID_ERROR_TYPE: u64 = 1 << 14;
const SINGLE_BIT_ECC: u8 = 2;
const MULTI_BIT_ECC: u8 = 3;

numbered! {
    /// How bad an error is.
    Severity: u8 {
        /// Data is lost, and the damage is contained.
        Recoverable = 0 as "recoverable",
        /// The system must not go on.
        Fatal = 1 as "fatal",
        /// The hardware has repaired it.
        Corrected = 2 as "corrected",
    }
}

/// Where an event's source lies in the region, if it has one.
pub fn source_offset(event: EventId) -> Option<u64> {
    let index = EVENTS.iter().position(|&other| other == event)?;
    Some(index as u64 * u64::from(SOURCE_SIZE))
}

/// An error in one page of RAM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryError {
    /// A physical address in that page.
    pub address: u64,
    /// How bad it is.
    pub severity: Severity,
}

impl MemoryError {
    /// The event that reports it: a local one to the hart that met it, or else a global one.
    pub fn event(self, local: bool) -> EventId {
        match (self.severity, local) {
            (Severity::Corrected, true) => EventId::LOCAL_LOW_RAS,
            (Severity::Corrected, false) => EventId::GLOBAL_LOW_RAS,
            (_, true) => EventId::LOCAL_HIGH_RAS,
            (_, false) => EventId::GLOBAL_HIGH_RAS,
        }
    }

    /// The status block that tells of it.
    pub fn encode(self) -> Block {
        let (status, kind) = match self.severity {
            Severity::Corrected => (CORRECTABLE, SINGLE_BIT_ECC),
            _ => (UNCORRECTABLE, MULTI_BIT_ECC),
        };
        let mut block: Block = [0; _];
        let mut put = |at: usize, bytes: &[u8]| block[at..][..bytes.len()].copy_from_slice(bytes);
        put(BLOCK_STATUS, &[status | ONE_ENTRY]);
        put(
            DATA_LENGTH,
            &(size_of::<Block>() - ENTRY).to_le_bytes()[..4],
        );
        put(BLOCK_SEVERITY, &[self.severity as u8]);
        put(ENTRY, &PLATFORM_MEMORY);
        put(ENTRY_SEVERITY, &[self.severity as u8]);
        put(REVISION, &0x300_u16.to_le_bytes());
        put(FLAGS, &[PRIMARY]);
        put(SECTION_LENGTH, &MEMORY_SIZE.to_le_bytes()[..4]);
        put(
            MEMORY,
            &(VALID_ADDRESS | VALID_ADDRESS_MASK | VALID_ERROR_TYPE).to_le_bytes(),
        );
        put(ADDRESS, &self.address.to_le_bytes());
        put(ADDRESS_MASK, &(!0xfff_u64).to_le_bytes());
        put(ERROR_TYPE, &[kind]);
        block
    }

    /// The error in a status block, if that is a memory error with an address.
    pub fn decode(block: &Block) -> Option<Self> {
        let word = |at: usize| block[at..].first_chunk().copied().map(u64::from_le_bytes);
        let fit = block[BLOCK_STATUS] & (UNCORRECTABLE | CORRECTABLE) != 0
            && block[ENTRY..].starts_with(&PLATFORM_MEMORY)
            && word(MEMORY)? & VALID_ADDRESS != 0;
        fit.then_some(Self {
            address: word(ADDRESS)?,
            severity: Severity::from_raw(block[ENTRY_SEVERITY])?,
        })
    }
}
