//! One out-of-line instance of every operation, under a plain name such as `this_cpu_add_u8`.
//!
//! Operations are otherwise inlined. The `stress` workload calls these, which gives a debugger or a
//! tool that injects at chosen instructions something to aim at.

use core::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use super::{Pair, PerCpu, Refused, Word};

macro_rules! outline {
    ($(fn $operation:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {
        pub trait Outlined: Word {
            $(fn $operation(variable: &PerCpu<Self>, $($argument: $type),*) $(-> $result)?;)*
        }
        outline!(
            [AtomicU8 "u8", AtomicU16 "u16", AtomicU32 "u32", AtomicU64 "u64"]
            { $(fn $operation($($argument: $type),*) $(-> $result)?;)* }
        );
    };
    ([$($word:ident $suffix:literal),*] $operations:tt) => {
        $(outline!($word $suffix $operations);)*
    };
    ($word:ident $suffix:literal {
        $(fn $operation:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*
    }) => {
        impl Outlined for $word {$(
            #[inline(never)]
            #[unsafe(export_name = concat!("this_cpu_", stringify!($operation), "_", $suffix))]
            fn $operation(variable: &PerCpu<Self>, $($argument: $type),*) $(-> $result)? {
                variable.this_cpu().$operation($($argument),*)
            }
        )*}
    };
}

outline! {
    fn read() -> Self::Value;
    fn write(value: Self::Value);
    fn add(value: Self::Value);
    fn and(value: Self::Value);
    fn or(value: Self::Value);
    fn add_return(value: Self::Value) -> Self::Value;
    fn xchg(value: Self::Value) -> Self::Value;
    fn cmpxchg(expected: Self::Value, new: Self::Value) -> Self::Value;
    fn try_cmpxchg(expected: &mut Self::Value, new: Self::Value) -> bool;
}

#[inline(never)]
#[unsafe(no_mangle)]
pub fn this_cpu_cmpxchg128(pair: &PerCpu<Pair>, expected: u128, new: u128) -> Result<(), Refused> {
    pair.this_cpu().cmpxchg128(expected, new)
}
