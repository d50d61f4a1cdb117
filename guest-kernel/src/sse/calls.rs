//! The SSE extension's functions, under whichever ID it is offered.

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use vsbi::abi::sse::{Attribute, EventId, Function, State, status};
use vsbi::abi::{Error, SbiResult};

use crate::hart::Hart;
use crate::sbi;

/// The extension ID in use, or zero.
pub static EXTENSION: AtomicUsize = AtomicUsize::new(0);

/// Settles on the first of these IDs that is offered.
pub fn choose_transport(candidates: &[u64]) {
    EXTENSION.store(sbi::first_offered(candidates).unwrap_or(0), Relaxed);
}

pub fn transport() -> Option<u64> {
    Some(EXTENSION.load(Relaxed) as u64).filter(|&id| id != 0)
}

/// # Safety
/// As for [`sbi::call`].
unsafe fn call<const N: usize>(function: Function, arguments: [usize; N]) -> SbiResult<()> {
    let extension = transport().ok_or(Error::NotSupported)?;
    // SAFETY: passed on to the caller.
    unsafe { sbi::call(extension as usize, function as usize, arguments) }.map(drop)
}

/// # Safety
/// `entry` must be fit to run with `argument`, until the event is unregistered.
pub unsafe fn register(
    event: EventId,
    entry: unsafe extern "C" fn(),
    argument: *const usize,
) -> SbiResult<()> {
    let arguments = [event.0 as usize, entry as usize, argument as usize];
    // SAFETY: passed on to the caller.
    unsafe { call(Function::Register, arguments) }
}

/// Reads `N` attributes in a row.
pub fn read<const N: usize>(event: EventId, first: Attribute) -> SbiResult<[usize; N]> {
    let mut values = [0; N];
    let arguments = [
        event.0 as usize,
        first as usize,
        N,
        &raw mut values as usize,
    ];
    // SAFETY: the buffer has room for them.
    unsafe { call(Function::ReadAttrs, arguments) }.map(|()| values)
}

pub fn write<const N: usize>(
    event: EventId,
    first: Attribute,
    values: [usize; N],
) -> SbiResult<()> {
    let arguments = [
        event.0 as usize,
        first as usize,
        N,
        &raw const values as usize,
    ];
    // SAFETY: the call only reads the buffer.
    unsafe { call(Function::WriteAttrs, arguments) }
}

/// The state of a global event, or of a local one on this hart.
pub fn state(event: EventId) -> SbiResult<State> {
    let [bits] = read(event, Attribute::Status)?;
    State::from_raw(bits as u64 & status::STATE_MASK).ok_or(Error::Failed)
}

fn plain(function: Function, event: EventId, hart: usize) -> SbiResult<()> {
    // SAFETY: the functions below take no address.
    unsafe { call(function, [event.0 as usize, hart]) }
}

pub fn unregister(event: EventId) -> SbiResult<()> {
    plain(Function::Unregister, event, 0)
}

pub fn enable(event: EventId) -> SbiResult<()> {
    plain(Function::Enable, event, 0)
}

pub fn disable(event: EventId) -> SbiResult<()> {
    plain(Function::Disable, event, 0)
}

/// Raises a local event on `hart`, or a global one on its preferred hart. Handlers may call it.
pub fn inject(event: EventId, hart: Hart) -> SbiResult<()> {
    plain(Function::Inject, event, hart.id())
}

/// Keeps events off this hart. It is no error if they are already, or if there is no SSE.
pub fn mask() {
    let _ = plain(Function::HartMask, EventId(0), 0);
}

pub fn unmask() {
    let _ = plain(Function::HartUnmask, EventId(0), 0);
}
