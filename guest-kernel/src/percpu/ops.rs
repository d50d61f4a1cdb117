//! Operations on this hart's copy of a word, with interrupts and preemption left on.
//!
//! Each is one load, one store, one AMO or one LR/SC loop, so it is atomic against whatever
//! interrupts it, SSE handlers included. None orders memory for other harts.

use core::fmt::Debug;
use core::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, AtomicUsize};

use super::isa::{self, ZABHA, ZACAS};
use super::{PerCpu, operation};
use crate::preempt::Pinned;

/// An atomic integer.
///
/// # Safety
/// It is 1, 2, 4 or 8 bytes wide and aligned to that, and every bit pattern is a value.
pub unsafe trait Word: Sync + Sized + 'static {
    type Value: Copy + Eq + Debug;
    const BYTES: usize = size_of::<Self>();
    const MASK: u64 = u64::MAX >> (64 - 8 * Self::BYTES);

    fn widen(value: Self::Value) -> u64;
    fn narrow(bits: u64) -> Self::Value;
    /// A plain load and a plain store, for a copy that is already in hand.
    fn peek(&self) -> u64;
    fn poke(&self, bits: u64);
}

macro_rules! words {
    ($($atomic:ident($value:ident)),*) => {$(
        // SAFETY: true of all of these.
        unsafe impl Word for $atomic {
            type Value = $value;

            fn widen(value: $value) -> u64 {
                value as _
            }

            fn narrow(bits: u64) -> $value {
                bits as _
            }

            fn peek(&self) -> u64 {
                Self::widen(self.load(core::sync::atomic::Ordering::Relaxed))
            }

            fn poke(&self, bits: u64) {
                self.store(Self::narrow(bits), core::sync::atomic::Ordering::Relaxed);
            }
        }
    )*};
}
words!(
    AtomicU8(u8),
    AtomicU16(u16),
    AtomicU32(u32),
    AtomicU64(u64),
    AtomicUsize(usize)
);

/// The copy of a variable on whichever hart runs the operation.
pub struct ThisCpu<'a, T: Sync, const RECOVER: bool = true>(pub(super) &'a PerCpu<T>);

impl<T: Sync> PerCpu<T> {
    #[inline(always)]
    pub fn this_cpu(&self) -> ThisCpu<'_, T> {
        ThisCpu(self)
    }

    /// The same operations, three instructions shorter, for a task that cannot move.
    #[inline(always)]
    pub fn pinned<'a>(&'a self, _: &'a impl Pinned) -> ThisCpu<'a, T, false> {
        ThisCpu(self)
    }
}

/// These give `hart_read!` and `hart_write!` their types.
impl<W: Word> PerCpu<W> {
    pub fn bytes(&self) -> usize {
        W::BYTES
    }

    pub fn value_of(&self, bits: u64) -> W::Value {
        W::narrow(bits)
    }

    pub fn bits_of(&self, value: W::Value) -> u64 {
        W::widen(value)
    }
}

/// An operation of one instruction, whose name is `$stem` and the letter for the word's width.
macro_rules! instruction {
    ($this:ident, $stem:literal, $rest:literal, $($operands:tt)*) => {
        match W::BYTES {
            1 => access!($this.0.base(), [concat!($stem, "b ", $rest)], $($operands)*),
            2 => access!($this.0.base(), [concat!($stem, "h ", $rest)], $($operands)*),
            4 => access!($this.0.base(), [concat!($stem, "w ", $rest)], $($operands)*),
            _ => access!($this.0.base(), [concat!($stem, "d ", $rest)], $($operands)*),
        }
    };
}

macro_rules! access {
    ($($arguments:tt)*) => {
        // SAFETY: the base is a per-CPU word, or the aligned word around one, whose other bytes the
        // access leaves as they are. Without `RECOVER` the handle borrows a guard. Instructions of
        // Zabha and Zacas are reached only after `isa::has`.
        unsafe { operation!(RECOVER, $($arguments)*) }
    };
}

/// An AMO at the word's own width. Returns the old value.
macro_rules! amo {
    ($this:ident, $stem:literal, $value:expr) => {{
        let (value, old): (u64, u64);
        value = $value;
        instruction!($this, $stem, "{old}, {value}, ({address})", old = out(reg) old, value = in(reg) value,);
        old
    }};
}

/// Replaces a field by what `$combine` leaves in `{new}`. Returns the old value.
macro_rules! update_field {
    ($field:expr, $combine:literal, $value:expr) => {{
        let (field, old): (Field, u64);
        field = $field;
        let value = field.place($value);
        access!(
            field.word,
            [
                "1: lr.w {old}, ({address})",
                $combine,
                "xor {new}, {new}, {old}",
                "and {new}, {new}, {mask}",
                "xor {new}, {new}, {old}",
                "sc.w {new}, {new}, ({address})",
                "bnez {new}, 1b",
            ],
            old = out(reg) old,
            new = out(reg) _,
            value = in(reg) value,
            mask = in(reg) field.mask,
        );
        old >> field.shift
    }};
}

/// The place of a byte or halfword in the 32-bit word around it. Blocks are aligned, so it is the
/// same on every hart. All stays 64 bits wide: LR.W sign-extends, and `mask` strips that off.
struct Field {
    word: usize,
    shift: usize,
    mask: u64,
}

impl Field {
    fn place(&self, bits: u64) -> u64 {
        bits << self.shift
    }
}

impl<W: Word, const RECOVER: bool> ThisCpu<'_, W, RECOVER> {
    #[inline(always)]
    fn has_amo() -> bool {
        W::BYTES >= 4 || isa::has(ZABHA)
    }

    #[inline(always)]
    fn field(&self) -> Field {
        let shift = 8 * (self.0.base() & 3);
        Field {
            word: self.0.base() & !3,
            shift,
            mask: W::MASK << shift,
        }
    }

    #[inline(always)]
    pub fn read(&self) -> W::Value {
        let bits: u64;
        instruction!(self, "l", "{bits}, ({address})", bits = out(reg) bits,);
        W::narrow(bits)
    }

    #[inline(always)]
    pub fn write(&self, value: W::Value) {
        let bits = W::widen(value);
        instruction!(self, "s", "{bits}, ({address})", bits = in(reg) bits,);
    }

    /// Wraps around.
    #[inline(always)]
    pub fn add(&self, value: W::Value) {
        self.add_return(value);
    }

    /// Returns the sum.
    #[inline(always)]
    pub fn add_return(&self, value: W::Value) -> W::Value {
        let bits = W::widen(value);
        let old = match Self::has_amo() {
            true => amo!(self, "amoadd.", bits),
            false => update_field!(self.field(), "add {new}, {old}, {value}", bits),
        };
        W::narrow(old.wrapping_add(bits))
    }

    /// A word-wide AMO does for a narrow word too: ones leave its neighbours alone.
    #[inline(always)]
    pub fn and(&self, value: W::Value) {
        if Self::has_amo() {
            amo!(self, "amoand.", W::widen(value));
        } else {
            let field = self.field();
            let bits = field.place(W::widen(value)) | !field.mask;
            access!(field.word, ["amoand.w {bits}, {bits}, ({address})"], bits = inout(reg) bits => _,);
        }
    }

    #[inline(always)]
    pub fn or(&self, value: W::Value) {
        if Self::has_amo() {
            amo!(self, "amoor.", W::widen(value));
        } else {
            let field = self.field();
            let bits = field.place(W::widen(value));
            access!(field.word, ["amoor.w {bits}, {bits}, ({address})"], bits = inout(reg) bits => _,);
        }
    }

    /// Returns the old value.
    #[inline(always)]
    pub fn xchg(&self, value: W::Value) -> W::Value {
        W::narrow(match Self::has_amo() {
            true => amo!(self, "amoswap.", W::widen(value)),
            false => update_field!(self.field(), "mv {new}, {value}", W::widen(value)),
        })
    }

    /// Stores `new` if it finds `expected`. Returns what it found.
    #[inline(always)]
    pub fn cmpxchg(&self, expected: W::Value, new: W::Value) -> W::Value {
        let (expected, new) = (W::widen(expected), W::widen(new));
        let mut found = expected;
        macro_rules! compare_and_store {
            ($width:literal, $expected:expr) => {
                access!(
                    self.0.base(),
                    [
                        concat!("1: lr.", $width, " {found}, ({address})"),
                        "bne {found}, {expected}, 2f",
                        concat!("sc.", $width, " {failed}, {new}, ({address})"),
                        "bnez {failed}, 1b",
                        "2:",
                    ],
                    found = out(reg) found,
                    failed = out(reg) _,
                    expected = in(reg) $expected,
                    new = in(reg) new,
                )
            };
        }

        if isa::has(if W::BYTES >= 4 { ZACAS } else { ZACAS | ZABHA }) {
            instruction!(self, "amocas.", "{found}, {new}, ({address})", found = inout(reg) found, new = in(reg) new,);
        } else if W::BYTES == 8 {
            compare_and_store!("d", expected);
        } else if W::BYTES == 4 {
            compare_and_store!("w", i64::from(expected as i32));
        } else {
            let field = self.field();
            access!(
                field.word,
                [
                    "1: lr.w {word}, ({address})",
                    "and {found}, {word}, {mask}",
                    "bne {found}, {expected}, 2f",
                    "xor {word}, {word}, {change}",
                    "sc.w {word}, {word}, ({address})",
                    "bnez {word}, 1b",
                    "2:",
                ],
                word = out(reg) _,
                found = out(reg) found,
                mask = in(reg) field.mask,
                expected = in(reg) field.place(expected),
                change = in(reg) field.place(expected ^ new),
            );
            found >>= field.shift;
        }
        W::narrow(found)
    }

    /// Like [`Self::cmpxchg`], but says whether it stored, and leaves what it found in `expected`.
    #[inline(always)]
    pub fn try_cmpxchg(&self, expected: &mut W::Value, new: W::Value) -> bool {
        let wanted = *expected;
        *expected = self.cmpxchg(wanted, new);
        *expected == wanted
    }
}
