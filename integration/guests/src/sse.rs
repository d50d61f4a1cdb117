//! SSE calls, and an entry point that gives each event a stack of its own.

use core::arch::global_asm;
use core::mem::offset_of;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use vsbi::abi::SbiResult;
/// Most urgent first, while priorities are equal.
pub use vsbi::abi::sse::STANDARD_EVENTS as EVENTS;
pub use vsbi::abi::sse::{Attribute, EventId, Function, State, config, flags, status};

use crate::boot::{self, MAX_HARTS};
use crate::{hart, sbi};

const STACK_SIZE: usize = 16 << 10;

pub(crate) static EXTENSION: AtomicU64 = AtomicU64::new(0);

pub type Handler = fn(&mut Frame);

/// The registers as the handler was entered. It completes with them, changed or not.
/// The event's entry argument is the address of its frame, and its stack lies below.
#[repr(C, align(16))]
pub struct Frame {
    pub x: [u64; 32],
    pub sepc: u64,
    pub sstatus: u64,
    pub event: EventId,
    handler: Handler,
}

unsafe extern "C" {
    fn event_entry();
    static mut event_stacks: [[[u8; STACK_SIZE]; EVENTS.len()]; MAX_HARTS];
}

global_asm!(
    r#"
    .section .stacks, "aw", @nobits
    .balign 4096
    .globl event_stacks, event_entry
event_stacks:
    .zero {stacks}

    .macro each_register op
    .irp n, 1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,18,19,20,21,22,23,24,25,26,27,28,29,30,31
    \op x\n, 8 * \n(a7)
    .endr
    .endm

    .text
event_entry:
    each_register sd
    sd a7, 8 * 17(a7)
    csrr t0, sepc
    sd t0, {sepc}(a7)
    csrr t0, sstatus
    sd t0, {sstatus}(a7)
    mv tp, a6
    mv sp, a7
    mv a0, a7
    call {dispatch}
    mv a7, sp
    ld t0, {sepc}(a7)
    csrw sepc, t0
    ld t0, {sstatus}(a7)
    csrw sstatus, t0
    each_register ld
    li a6, {complete}
    ld a7, {extension}
    ecall
    unimp
    "#,
    stacks = const STACK_SIZE * EVENTS.len() * MAX_HARTS,
    sepc = const offset_of!(Frame, sepc),
    sstatus = const offset_of!(Frame, sstatus),
    complete = const Function::Complete as u64,
    dispatch = sym dispatch,
    extension = sym EXTENSION,
);

extern "C" fn dispatch(frame: &mut Frame) {
    (frame.handler)(frame);
}

/// The extension ID in use.
pub fn extension() -> u64 {
    EXTENSION.load(Relaxed)
}

#[inline]
pub fn call<const N: usize>(function: Function, arguments: [u64; N]) -> SbiResult<()> {
    sbi::call(extension(), function as u64, arguments).map(drop)
}

pub fn entry_pc() -> u64 {
    event_entry as *const () as u64
}

/// The entry argument that makes [`entry_pc`] call `handler`. `event` is one of [`EVENTS`].
pub fn entry_argument(event: EventId, handler: Handler) -> u64 {
    let owner = if event.is_global() { 0 } else { hart::id() };
    let slot = EVENTS.iter().position(|&known| known == event).unwrap();
    // SAFETY: the frame lies at the top of a stack that belongs to this event alone. Its handler
    // has read these two fields by the time that it could come here itself.
    unsafe {
        let stack = &raw mut event_stacks[boot::index(owner)][slot];
        let frame = stack.add(1).cast::<Frame>().sub(1);
        (&raw mut (*frame).event).write(event);
        (&raw mut (*frame).handler).write(handler);
        frame as u64
    }
}

pub fn register(event: EventId, handler: Handler) -> SbiResult<()> {
    let argument = entry_argument(event, handler);
    call(Function::Register, [event.0.into(), entry_pc(), argument])
}

pub fn unregister(event: EventId) -> SbiResult<()> {
    call(Function::Unregister, [event.0.into()])
}

pub fn enable(event: EventId) -> SbiResult<()> {
    call(Function::Enable, [event.0.into()])
}

pub fn disable(event: EventId) -> SbiResult<()> {
    call(Function::Disable, [event.0.into()])
}

#[inline]
pub fn inject(event: EventId, hart: u64) -> SbiResult<()> {
    call(Function::Inject, [event.0.into(), hart])
}

pub fn unmask() -> SbiResult<()> {
    call(Function::HartUnmask, [])
}

pub fn mask() -> SbiResult<()> {
    call(Function::HartMask, [])
}

pub fn read<const N: usize>(event: EventId, first: Attribute) -> SbiResult<[u64; N]> {
    let mut values = [0; N];
    let buffer = values.as_mut_ptr() as u64;
    call(
        Function::ReadAttrs,
        [event.0.into(), first as u64, N as u64, buffer],
    )?;
    Ok(values)
}

pub fn write<const N: usize>(event: EventId, first: Attribute, values: [u64; N]) -> SbiResult<()> {
    let buffer = values.as_ptr() as u64;
    call(
        Function::WriteAttrs,
        [event.0.into(), first as u64, N as u64, buffer],
    )
}

#[track_caller]
pub fn get(event: EventId, attribute: Attribute) -> u64 {
    read::<1>(event, attribute).unwrap()[0]
}

#[track_caller]
pub fn state(event: EventId) -> State {
    State::from_raw(get(event, Attribute::Status) & status::STATE_MASK).unwrap()
}

#[track_caller]
pub fn pending(event: EventId) -> bool {
    get(event, Attribute::Status) & status::PENDING != 0
}

/// Registers and enables an event for the calling hart.
#[track_caller]
pub fn listen(event: EventId, handler: Handler) {
    register(event, handler).unwrap();
    if event.is_global() {
        write(event, Attribute::PreferredHart, [hart::id()]).unwrap();
    }
    enable(event).unwrap();
}

/// Undoes [`listen`].
#[track_caller]
pub fn forget(event: EventId) {
    disable(event).unwrap();
    unregister(event).unwrap();
}
