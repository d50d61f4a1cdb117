//! One vCPU: its registers, and its exits as a type.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use kvm_bindings::*;
use kvm_ioctls::{VcpuFd, VmFd};
use vsbi::platform::Call;

use super::{Doing, Error, RegId, ioctls};
use crate::vm::bridge::Mailbox;

/// An SBI call that is ours to serve, laid out as in `kvm_run`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct SbiExit {
    pub extension: u64,
    pub call: Call,
}

/// A load or a store outside RAM.
#[derive(Clone, Copy, Debug)]
pub struct Access {
    pub address: u64,
    pub bytes: usize,
    /// What a store writes.
    pub data: Option<[u8; 8]>,
}

/// Why `KVM_RUN` returned. An instruction that we are asked to serve is finished only by the next
/// `KVM_RUN`, which stores the result and steps the pc.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// By a signal.
    Interrupted,
    /// See [`Vcpu::sbi_call`], and answer with [`Vcpu::answer_sbi`].
    Sbi,
    /// The bridge stopped the hart right after the call in the [`Mailbox`], which KVM has answered
    /// and finished.
    Bridged,
    /// The bridge saw a call, but could not bring it to us before the guest went on.
    BridgeMissed,
    /// See [`Vcpu::access`], and answer a load with [`Vcpu::answer_load`].
    Access,
    /// Only `seed` comes here. Answer with [`Vcpu::answer_csr`].
    Csr,
    PowerOff,
    /// A power-off with a system failure as its reason.
    Failure,
    Reboot,
    /// An `ebreak`, with the pc still on it. See [`Vcpu::trap_breakpoints`].
    Breakpoint,
    /// A fetch, an atomic or an FP access outside RAM, none of which KVM can emulate.
    OutsideRam,
    /// Anything else. See [`Vcpu::exit_reason`].
    Other,
}

/// Only the thread that runs a vCPU has this, so only that thread touches its registers.
#[derive(Debug)]
pub struct Vcpu {
    pub(super) fd: Arc<VcpuFd>,
    /// The mapping that `fd` owns. A signal handler writes one byte of it, so we never make a
    /// reference to the whole.
    run: NonNull<kvm_run>,
}

// SAFETY: the mapping is tied to no thread, and `fd` keeps it alive.
unsafe impl Send for Vcpu {}

/// The one thing that other threads may do to a vCPU.
#[derive(Debug)]
pub struct ExternalInterrupt(Arc<VcpuFd>);

impl std::os::fd::AsRawFd for ExternalInterrupt {
    fn as_raw_fd(&self) -> std::os::fd::RawFd {
        self.0.as_raw_fd()
    }
}

impl ExternalInterrupt {
    pub fn set(&self, level: bool) -> Result<(), Error> {
        ioctls::interrupt(&self.0, level).doing("interrupt a hart")
    }
}

impl Vcpu {
    pub fn new(vm: &VmFd, hart: usize) -> Result<Self, Error> {
        let mut fd = vm.create_vcpu(hart as u64).doing("create a vCPU")?;
        let run = NonNull::from(fd.get_kvm_run());
        Ok(Self {
            fd: Arc::new(fd),
            run,
        })
    }

    pub fn external_interrupt(&self) -> ExternalInterrupt {
        ExternalInterrupt(self.fd.clone())
    }

    #[inline]
    pub fn get(&self, reg: RegId) -> Result<u64, Error> {
        let mut value = 0;
        ioctls::move_register(&self.fd, reg.0, &mut value, false).doing("read a register")?;
        Ok(value)
    }

    #[inline]
    pub fn set(&self, reg: RegId, mut value: u64) -> Result<(), Error> {
        ioctls::move_register(&self.fd, reg.0, &mut value, true).doing("write a register")
    }

    pub fn block_while_running(&self, signals: u64) -> Result<(), Error> {
        ioctls::set_signal_mask(&self.fd, signals).doing("set a hart's signal mask")
    }

    /// Whether the hart is in the HSM's stopped state.
    pub fn is_stopped(&self) -> Result<bool, Error> {
        let state = self.fd.get_mp_state().doing("tell whether a hart runs")?;
        Ok(state.mp_state == KVM_MP_STATE_STOPPED)
    }

    /// Whether an `ebreak` exits to us, instead of trapping in the guest.
    pub fn trap_breakpoints(&self, on: bool) -> Result<(), Error> {
        ioctls::set_guest_debug(&self.fd, on).doing("catch breakpoints")
    }

    /// While this is nonzero, `KVM_RUN` finishes the last instruction and returns at once.
    pub fn immediate_exit(&self) -> &AtomicU8 {
        // SAFETY: the byte is mapped while `self` lives, and we access it only through this.
        unsafe { AtomicU8::from_ptr(&raw mut (*self.run.as_ptr()).immediate_exit) }
    }

    /// Lets KVM finish the instruction that we served, without running the next.
    pub fn finish_instruction(&mut self) -> Result<(), Error> {
        self.immediate_exit().store(1, Ordering::SeqCst);
        self.run([0; 3]).map(drop)
    }

    /// The part of the `kvm_run` page that KVM does not use.
    #[inline]
    pub fn mailbox(&mut self) -> &mut Mailbox {
        // SAFETY: it lies within the mapping and apart from `kvm_run`, any bits are valid in it, and
        // the kernel writes it only during KVM_RUN, which needs `self`.
        unsafe { self.run.byte_add(Mailbox::OFFSET).cast().as_mut() }
    }

    /// `spare` is zeros, or what [`Mailbox::open`] returned.
    #[inline(always)]
    pub fn run(&mut self, spare: [u64; 3]) -> Result<Exit, Error> {
        match ioctls::run(&self.fd, spare) {
            // SAFETY: KVM_RUN has just succeeded.
            Ok(()) => Ok(unsafe { self.decode_exit() }),
            Err(error) if error.errno() == libc::EINTR => Ok(Exit::Interrupted),
            Err(error) if error.errno() == libc::EOPNOTSUPP => Ok(Exit::OutsideRam),
            Err(error) => Err(error).doing("run a hart"),
        }
    }

    /// # Safety
    /// `exit_reason` must name the member of the union that KVM filled.
    #[inline(always)]
    unsafe fn decode_exit(&self) -> Exit {
        let run = self.run.as_ptr();
        // SAFETY: the mapping is live, KVM writes it only during KVM_RUN, and the caller vouches
        // for the member.
        unsafe {
            let exit = &(*run).__bindgen_anon_1;
            match self.exit_reason() {
                KVM_EXIT_RISCV_SBI => Exit::Sbi,
                KVM_EXIT_MMIO => Exit::Access,
                KVM_EXIT_DEBUG => Exit::Breakpoint,
                KVM_EXIT_RISCV_CSR => Exit::Csr,
                KVM_EXIT_SYSTEM_EVENT if exit.system_event.type_ == KVM_SYSTEM_EVENT_RESET => {
                    Exit::Reboot
                }
                // The first datum is SRST's reason, where 0 means "none" and 1 "system failure".
                KVM_EXIT_SYSTEM_EVENT if exit.system_event.type_ == KVM_SYSTEM_EVENT_SHUTDOWN => {
                    match exit.system_event.__bindgen_anon_1.data[0] {
                        0 => Exit::PowerOff,
                        _ => Exit::Failure,
                    }
                }
                _ => Exit::Other,
            }
        }
    }

    /// The last exit's `KVM_EXIT_*` number.
    pub fn exit_reason(&self) -> u32 {
        // SAFETY: the mapping is live, and KVM writes it only during KVM_RUN.
        unsafe { (*self.run.as_ptr()).exit_reason }
    }

    /// The access of an [`Exit::Access`].
    pub fn access(&self) -> Access {
        // SAFETY: as in `answer_sbi`.
        let mmio = unsafe { (*self.run.as_ptr()).__bindgen_anon_1.mmio };
        Access {
            address: mmio.phys_addr,
            bytes: mmio.len.min(8) as usize,
            data: (mmio.is_write != 0).then_some(mmio.data),
        }
    }

    /// The call of an [`Exit::Sbi`].
    #[inline]
    pub fn sbi_call(&self) -> &SbiExit {
        // SAFETY: the member begins with the same words, any bits are valid in them, and KVM writes
        // them only during KVM_RUN, which needs `self`.
        unsafe { &*(&raw const (*self.run.as_ptr()).__bindgen_anon_1.riscv_sbi).cast() }
    }

    /// What the call returns in `a0` and `a1`.
    pub fn answer_sbi(&mut self, registers: [u64; 2]) {
        // SAFETY: the mapping is live, and any bits are valid in any member of the union.
        unsafe { (*self.run.as_ptr()).__bindgen_anon_1.riscv_sbi.ret = registers }
    }

    pub fn answer_load(&mut self, data: [u8; 8]) {
        // SAFETY: as in `answer_sbi`.
        unsafe { (*self.run.as_ptr()).__bindgen_anon_1.mmio.data = data }
    }

    pub fn answer_csr(&mut self, value: u64) {
        // SAFETY: as in `answer_sbi`.
        unsafe { (*self.run.as_ptr()).__bindgen_anon_1.riscv_csr.ret_value = value }
    }
}
