//! The numbers that a guest and an SBI implementation agree on (SBI specification 3.0, RV64).

/// Declares an enum of ABI numbers, with the way back from a number and a name for logs.
macro_rules! numbered {
    ($(#[$doc:meta])* $name:ident: $repr:ident {
        $($(#[$item_doc:meta])* $item:ident = $value:literal as $text:literal,)*
    }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[repr($repr)]
        pub enum $name {
            $($(#[$item_doc])* $item = $value,)*
        }

        impl $name {
            /// Every value, in the specification's order.
            pub const ALL: &[Self] = &[$(Self::$item),*];

            /// The value with this number, if there is one.
            pub const fn from_raw(raw: $repr) -> Option<Self> {
                match raw {
                    $($value => Some(Self::$item),)*
                    _ => None,
                }
            }

            /// The name used in logs and messages.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$item => $text,)*
                }
            }
        }

        impl core::fmt::Display for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                f.pad(self.name())
            }
        }
    };
}

pub mod pmu;
pub mod ras;
pub mod sse;
pub mod takeover;

/// Set in a standard extension ID, this moves it into the experimental range, which KVM forwards.
pub const ALIAS_BIT: u64 = 0x0800_0000;

numbered! {
    /// What a failed call leaves in `a0`.
    Error: i64 {
        /// For no stated reason.
        Failed = -1 as "FAILED",
        /// The function or its subject is not offered.
        NotSupported = -2 as "NOT_SUPPORTED",
        /// An argument has no meaning.
        InvalidParam = -3 as "INVALID_PARAM",
        /// The subject is read-only or off limits.
        Denied = -4 as "DENIED",
        /// A buffer is misaligned or outside RAM.
        InvalidAddress = -5 as "INVALID_ADDRESS",
        /// The subject is there already.
        AlreadyAvailable = -6 as "ALREADY_AVAILABLE",
        /// The subject is running already.
        AlreadyStarted = -7 as "ALREADY_STARTED",
        /// The subject is stopped already.
        AlreadyStopped = -8 as "ALREADY_STOPPED",
        /// The call needs shared memory that was never set.
        NoShmem = -9 as "NO_SHMEM",
        /// The subject's state forbids the call.
        InvalidState = -10 as "INVALID_STATE",
        /// A range runs past the last valid item.
        BadRange = -11 as "BAD_RANGE",
        /// The call ran out of time.
        Timeout = -12 as "TIMEOUT",
        /// Input or output failed.
        Io = -13 as "IO",
        /// The subject is locked.
        DeniedLocked = -14 as "DENIED_LOCKED",
    }
}

impl core::error::Error for Error {}

/// A call's value, or why it failed.
pub type SbiResult<T = u64> = Result<T, Error>;

/// A result as the caller finds it in `a0` and `a1`.
pub const fn encode(result: SbiResult) -> [u64; 2] {
    match result {
        Ok(value) => [0, value],
        Err(error) => [(error as i64).cast_unsigned(), 0],
    }
}

/// The result that `a0` and `a1` stand for. An unknown error number reads as [`Error::Failed`].
pub const fn decode([a0, a1]: [u64; 2]) -> SbiResult {
    if a0 == 0 {
        return Ok(a1);
    }
    match Error::from_raw(a0.cast_signed()) {
        Some(error) => Err(error),
        None => Err(Error::Failed),
    }
}

/// The part of a register that a `uint32_t` parameter occupies; the rest is ignored.
pub const fn low_word(register: u64) -> u32 {
    (register & 0xffff_ffff) as u32
}
