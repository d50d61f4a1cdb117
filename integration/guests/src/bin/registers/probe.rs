//! Runs a few instructions with every register under control.

use core::arch::global_asm;
use core::mem::offset_of;
use core::ops::Range;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Registers {
    pub x: [u64; 32],
    pub f: [u64; 32],
    pub sstatus: u64,
    pub sepc: u64,
    pub scause: u64,
    pub stval: u64,
}

#[repr(C)]
#[derive(Default)]
struct Probe {
    before: Registers,
    after: Registers,
    caller: Registers,
    stvec: u64,
}

/// The instructions under test. Each that leaves the guest is followed by one that counts in `t2`,
/// so that a skipped or repeated instruction shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Body {
    /// Counts `t0` down to zero, and `t2` up as far.
    Loop,
    /// The same in user mode, by way of `sret`. It ends in a trap.
    UserLoop,
    Wfi,
    /// Through the byte at `t1`, copies `a6` to `a7` and `a1` to `a0`.
    Device,
    Ecall,
}

unsafe extern "C" {
    fn probe_run(probe: *mut Probe, body: u64);
    /// For each [`Body`]: its entry, and the start and end of the instructions under test.
    safe static PROBE_BODIES: [[u64; 3]; 5];
}

global_asm!(
    r#"
    .option arch, +d
    # Every register but ra and t6, at an offset from t6.
    .macro most x_op, f_op, offset
    .irp n, 2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30
    \x_op x\n, \offset + 8 * \n(t6)
    .endr
    .irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31
    \f_op f\n, \offset + {f} + 8 * \n(t6)
    .endr
    .endm

    .macro each_csr action
    \action sstatus, {sstatus}
    \action sepc, {sepc}
    \action scause, {scause}
    \action stval, {stval}
    .endm
    .macro load_csr name, offset
    ld t0, \offset(t6)
    csrw \name, t0
    .endm
    .macro store_csr name, offset
    csrr t0, \name
    sd t0, {after} + \offset(t6)
    .endm

    .macro body name
\name:
    ld ra, 8(t6)
    ld t6, 8 * 31(t6)
\name\()_start:
    .endm
    .macro count_down
1:  addi t0, t0, -1
    addi t2, t2, 1
    bgtz t0, 1b
    .endm

    .text
    .globl probe_run, PROBE_BODIES
probe_run:
    mv t6, a0
    csrw sscratch, t6
    sd ra, {caller} + 8(t6)
    most sd, fsd, {caller}
    mv ra, a1
    la t0, .Ldone
    csrrw t0, stvec, t0
    sd t0, {stvec}(t6)
    each_csr load_csr
    most ld, fld, 0
    ret

    body .Lloop
    count_down
.Lloop_end:
    j .Ldone

    body .Luser
    sret
.Luser_code:
    count_down
.Luser_end:
    ecall

    body .Lwfi
    wfi
    addi t2, t2, 1
.Lwfi_end:
    j .Ldone

    body .Ldevice
    sb a6, (t1)
    addi t2, t2, 1
    lbu a7, (t1)
    addi t2, t2, 1
    sb a1, (t1)
    addi t2, t2, 1
    lbu a0, (t1)
    addi t2, t2, 1
.Ldevice_end:
    j .Ldone

    body .Lecall
    ecall
    addi t2, t2, 1
.Lecall_end:
    j .Ldone

    .balign 4
.Ldone:
    csrrw t6, sscratch, t6
    sd ra, {after} + 8(t6)
    most sd, fsd, {after}
    csrr t0, sscratch
    sd t0, {after} + 8 * 31(t6)
    each_csr store_csr
    ld t0, {stvec}(t6)
    csrw stvec, t0
    ld ra, {caller} + 8(t6)
    most ld, fld, {caller}
    ret

    .section .rodata
    .balign 8
PROBE_BODIES:
    .dword .Lloop, .Lloop_start, .Lloop_end
    .dword .Luser, .Luser_code, .Luser_end
    .dword .Lwfi, .Lwfi_start, .Lwfi_end
    .dword .Ldevice, .Ldevice_start, .Ldevice_end
    .dword .Lecall, .Lecall_start, .Lecall_end
    "#,
    f = const offset_of!(Registers, f),
    sstatus = const offset_of!(Registers, sstatus),
    sepc = const offset_of!(Registers, sepc),
    scause = const offset_of!(Registers, scause),
    stval = const offset_of!(Registers, stval),
    after = const offset_of!(Probe, after),
    caller = const offset_of!(Probe, caller),
    stvec = const offset_of!(Probe, stvec),
);

impl Body {
    /// Where its instructions are.
    pub fn code(self) -> Range<u64> {
        let [_, start, end] = PROBE_BODIES[self as usize];
        start..end
    }

    /// Loads the registers, runs, and returns the registers as they then are.
    pub fn run(self, before: Registers) -> Registers {
        let mut probe = Probe {
            before,
            ..Probe::default()
        };
        // SAFETY: it puts the caller's registers and trap vector back, and no body touches RAM.
        // An event handler that interrupts it uses none of the registers that it finds.
        unsafe { probe_run(&raw mut probe, PROBE_BODIES[self as usize][0]) };
        probe.after
    }
}
