//! The Performance Monitoring Unit extension.

/// The standard extension ID.
pub const EID: u64 = 0x50_4d55;
/// The same extension under an ID that stock KVM forwards to userspace.
pub const ALIAS_EID: u64 = EID | super::ALIAS_BIT;

numbered! {
    /// The function ID, passed in `a6`. A set of counters is a base index and a mask above it.
    Function: u64 {
        /// Returns how many counters there are.
        NumCounters = 0 as "num_counters",
        /// `(counter)`; returns the [`info`] bits.
        CounterInfo = 1 as "counter_get_info",
        /// `(base, mask, flags, event, event data)`; returns the chosen counter.
        ConfigMatching = 2 as "counter_config_matching",
        /// `(base, mask, flags, initial value)`
        Start = 3 as "counter_start",
        /// `(base, mask, flags)`
        Stop = 4 as "counter_stop",
        /// `(counter)`; returns a firmware counter's value.
        FirmwareRead = 5 as "counter_fw_read",
        /// `(counter)`; the upper half of that value on RV32, and so always 0.
        FirmwareReadHigh = 6 as "counter_fw_read_hi",
        /// `(address low, address high, flags)`
        SetSnapshot = 7 as "snapshot_set_shmem",
        /// `(address low, address high, entries, flags)`
        EventInfo = 8 as "event_get_info",
    }
}

/// Bits of [`Function::CounterInfo`]'s result.
pub mod info {
    /// The CSR of a hardware counter.
    pub const CSR_MASK: u64 = 0xfff;
    /// Where the six bits that hold the width, less one, begin.
    pub const WIDTH_SHIFT: u32 = 12;
    /// The counter has no CSR and is read by an SBI call.
    pub const FIRMWARE: u64 = 1 << 63;
}

/// Flags of [`Function::ConfigMatching`].
pub mod config {
    /// Take the first counter of the set, even if it is in use.
    pub const SKIP_MATCH: u64 = 1 << 0;
    /// Zero the counter.
    pub const CLEAR_VALUE: u64 = 1 << 1;
    /// Start the counter.
    pub const AUTO_START: u64 = 1 << 2;
    /// Do not count in user mode.
    pub const INHIBIT_USER: u64 = 1 << 5;
    /// Do not count in supervisor mode.
    pub const INHIBIT_SUPERVISOR: u64 = 1 << 6;
    /// Every bit that is not reserved.
    pub const ALL: u64 = 0xff;
}

/// Flags of [`Function::Start`].
pub mod start {
    /// Count on from the call's initial value.
    pub const SET_VALUE: u64 = 1 << 0;
    /// Count on from the values in the snapshot page.
    pub const FROM_SNAPSHOT: u64 = 1 << 1;
}

/// Flags of [`Function::Stop`].
pub mod stop {
    /// Free the counter for another event.
    pub const RESET: u64 = 1 << 0;
    /// Write values and overflow bits to the snapshot page.
    pub const TAKE_SNAPSHOT: u64 = 1 << 1;
}

/// Event indexes: a type in bits 16 to 19 and a code below.
pub mod event {
    /// Processor cycles.
    pub const CYCLES: u64 = 1;
    /// Retired instructions.
    pub const INSTRUCTIONS: u64 = 2;
    /// Where the type begins.
    pub const TYPE_SHIFT: u32 = 16;
}

/// The snapshot page. Bits and values are indexed from the base of the call's set of counters.
pub mod snapshot {
    /// Its size and alignment.
    pub const SIZE: u64 = 4096;
    /// The offset of the bitmap of counters that overflowed.
    pub const OVERFLOWED: u64 = 0;
    /// The offset of the 64 counter values.
    pub const VALUES: u64 = 8;
}
