//! The Supervisor Software Events extension.

use core::fmt;

/// The standard extension ID.
pub const EID: u64 = 0x53_5345;
/// The same extension under an ID that stock KVM forwards to userspace.
pub const ALIAS_EID: u64 = EID | super::ALIAS_BIT;

numbered! {
    /// The function ID, passed in `a6`.
    Function: u64 {
        /// `(event, first attribute, count, address low, address high)`
        ReadAttrs = 0 as "read_attrs",
        /// `(event, first attribute, count, address low, address high)`
        WriteAttrs = 1 as "write_attrs",
        /// `(event, entry pc, entry argument)`
        Register = 2 as "register",
        /// `(event)`
        Unregister = 3 as "unregister",
        /// `(event)`
        Enable = 4 as "enable",
        /// `(event)`
        Disable = 5 as "disable",
        /// Ends the running handler and resumes what it interrupted.
        Complete = 6 as "complete",
        /// `(event, hart)`
        Inject = 7 as "inject",
        /// Lets the calling hart take events.
        HartUnmask = 8 as "hart_unmask",
        /// Keeps events off the calling hart.
        HartMask = 9 as "hart_mask",
    }
}

numbered! {
    /// An event's attributes. Each is one 64-bit word, packed from the start of the buffer.
    Attribute: u32 {
        /// The [`State`] and the [`status`] bits. Read-only.
        Status = 0 as "status",
        /// Lower is more urgent; ties go to the lower event ID.
        Priority = 1 as "priority",
        /// The [`config`] bits.
        Config = 2 as "config",
        /// Where a global event runs. Read-only for a local one.
        PreferredHart = 3 as "preferred_hart",
        /// Where the handler starts. Read-only.
        EntryPc = 4 as "entry_pc",
        /// What the handler finds in `a7`. Read-only.
        EntryArg = 5 as "entry_arg",
        /// `sepc` before entry.
        InterruptedSepc = 6 as "interrupted_sepc",
        /// The [`flags`] bits before entry.
        InterruptedFlags = 7 as "interrupted_flags",
        /// `a6` before entry.
        InterruptedA6 = 8 as "interrupted_a6",
        /// `a7` before entry.
        InterruptedA7 = 9 as "interrupted_a7",
    }
}

numbered! {
    /// Where an event stands: the low two bits of [`Attribute::Status`].
    State: u64 {
        /// It has no handler.
        Unused = 0 as "unused",
        /// It has a handler, which is not to be entered.
        Registered = 1 as "registered",
        /// Its handler may be entered.
        Enabled = 2 as "enabled",
        /// Its handler was entered and has not completed.
        Running = 3 as "running",
    }
}

/// Bits of [`Attribute::Status`].
pub mod status {
    /// The [`State`](super::State).
    pub const STATE_MASK: u64 = 0b11;
    /// The event was raised and has not been entered yet.
    pub const PENDING: u64 = 1 << 2;
    /// The guest may inject the event.
    pub const INJECTABLE: u64 = 1 << 3;
}

/// Bits of [`Attribute::Config`].
pub mod config {
    /// Completion disables the event.
    pub const ONE_SHOT: u64 = 1 << 0;
}

/// Bits of [`Attribute::InterruptedFlags`].
pub mod flags {
    /// `sstatus.SPP`
    pub const SPP: u64 = 1 << 0;
    /// `sstatus.SPIE`
    pub const SPIE: u64 = 1 << 1;
    /// `hstatus.SPV`
    pub const SPV: u64 = 1 << 2;
    /// `hstatus.SPVP`
    pub const SPVP: u64 = 1 << 3;
    /// `sstatus.SPELP`
    pub const SPELP: u64 = 1 << 4;
    /// `sstatus.SDT`
    pub const SDT: u64 = 1 << 5;
    /// Every bit that is not reserved.
    pub const ALL: u64 = SPP | SPIE | SPV | SPVP | SPELP | SDT;
}

/// An event's number. It displays as its name, if it has one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EventId(pub u32);

impl EventId {
    /// An urgent hardware error of one hart.
    pub const LOCAL_HIGH_RAS: Self = Self(0x0000_0000);
    /// A trap taken during trap entry.
    pub const LOCAL_DOUBLE_TRAP: Self = Self(0x0000_0001);
    /// An urgent hardware error of the machine.
    pub const GLOBAL_HIGH_RAS: Self = Self(0x0000_8000);
    /// One of the hart's counters overflowed.
    pub const PMU_OVERFLOW: Self = Self(0x0001_0000);
    /// A hardware error of one hart that can wait.
    pub const LOCAL_LOW_RAS: Self = Self(0x0010_0000);
    /// A hardware error of the machine that can wait.
    pub const GLOBAL_LOW_RAS: Self = Self(0x0010_8000);
    /// Injected by software, for one hart.
    pub const LOCAL_SOFTWARE: Self = Self(0xffff_0000);
    /// Injected by software, for the machine.
    pub const GLOBAL_SOFTWARE: Self = Self(0xffff_8000);

    /// The events that the specification defines, with our names for them.
    pub const STANDARD: [(Self, &str); 8] = [
        (Self::LOCAL_HIGH_RAS, "local-high-ras"),
        (Self::LOCAL_DOUBLE_TRAP, "local-double-trap"),
        (Self::GLOBAL_HIGH_RAS, "global-high-ras"),
        (Self::PMU_OVERFLOW, "pmu-overflow"),
        (Self::LOCAL_LOW_RAS, "local-low-ras"),
        (Self::GLOBAL_LOW_RAS, "global-low-ras"),
        (Self::LOCAL_SOFTWARE, "local-software"),
        (Self::GLOBAL_SOFTWARE, "global-software"),
    ];

    /// Whether all harts share the event, rather than each having its own.
    pub const fn is_global(self) -> bool {
        self.0 & (1 << 15) != 0
    }

    /// The name of a standard event.
    pub fn name(self) -> Option<&'static str> {
        let (_, name) = Self::STANDARD.iter().find(|(id, _)| *id == self)?;
        Some(name)
    }
}

/// The standard events that the model can serve: all but the double trap.
pub const STANDARD_EVENTS: [EventId; 7] = [
    EventId::LOCAL_HIGH_RAS,
    EventId::GLOBAL_HIGH_RAS,
    EventId::PMU_OVERFLOW,
    EventId::LOCAL_LOW_RAS,
    EventId::GLOBAL_LOW_RAS,
    EventId::LOCAL_SOFTWARE,
    EventId::GLOBAL_SOFTWARE,
];

impl fmt::Display for EventId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name() {
            Some(name) => f.pad(name),
            None => write!(f, "{:#010x}", self.0),
        }
    }
}
