//! One vCPU: its registers, and its exits as a type.

use std::cell::Cell;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use kvm_bindings::*;
use kvm_ioctls::{VcpuFd, VmFd};
use vsbi::platform::Call;

use super::pin::CpuPin;
use super::{Doing, Error, RegId, ioctls, release};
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
    /// An access to [`Vcpu::csr_number`]. Answer with [`Vcpu::answer_csr`] or [`Vcpu::refuse_csr`].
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
pub struct Vcpu {
    pub(super) fd: Arc<VcpuFd>,
    /// The mapping that `fd` owns. A signal handler writes one byte of it, so we never make a
    /// reference to the whole.
    run: NonNull<kvm_run>,
    /// On a host that can lose CSR writes.
    pin: Option<CpuPin>,
    /// A CSR has been written since the last run. Before the first, there is nothing to lose.
    csr_written: Cell<Option<bool>>,
    /// From Linux 6.16 a reset, and so every `hart_start`, leaves `scounteren` at 0 instead of 7.
    pub zeroes_scounteren: bool,
}

/// A vCPU's `immediate_exit`, which stays mapped for as long as this lives.
pub struct ImmediateExit {
    _mapping: Arc<VcpuFd>,
    flag: NonNull<AtomicU8>,
}

impl ImmediateExit {
    pub fn as_ptr(&self) -> *mut AtomicU8 {
        self.flag.as_ptr()
    }
}

// SAFETY: neither the mapping nor a timer's ID is tied to a thread, and `fd` keeps the mapping alive.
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
        // Only the address is kept: the reference covers less than the page, and would not last.
        let address = NonNull::from(fd.get_kvm_run()).addr();
        let mut vcpu = Self {
            fd: Arc::new(fd),
            run: NonNull::with_exposed_provenance(address),
            pin: release::is_at_least(7, 1).then(CpuPin::default),
            csr_written: Cell::new(None),
            zeroes_scounteren: false,
        };
        vcpu.zeroes_scounteren = vcpu.get(RegId::SCOUNTEREN)? == 0;
        Ok(vcpu)
    }

    /// Lets user mode read the counters and use the state of Smstateen, as under OpenSBI, unless
    /// the guest has chosen otherwise. Kernels that know nothing of those CSRs rely on it.
    pub fn open_user_access(&self) -> Result<(), Error> {
        if self.zeroes_scounteren && self.get(RegId::SCOUNTEREN)? == 0 {
            self.set(RegId::SCOUNTEREN, 0b111)?;
        }
        match self.get(RegId::SSTATEEN0) {
            Ok(0) => self.set(RegId::SSTATEEN0, u64::MAX),
            // Without Smstateen there is no such register.
            _ => Ok(()),
        }
    }

    pub(super) fn note_write(&self, reg: RegId) {
        if reg.is_hardware_csr() {
            self.csr_written.update(|written| written.map(|_| true));
        }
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
        self.note_write(reg);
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
        // This is a bit of `hedeleg`, which KVM loads along with the guest's CSRs.
        self.note_write(RegId::SSTATUS);
        ioctls::set_guest_debug(&self.fd, on).doing("catch breakpoints")
    }

    /// While this is nonzero, `KVM_RUN` finishes the last instruction and returns at once.
    pub fn immediate_exit(&self) -> &AtomicU8 {
        // SAFETY: the byte is mapped while `self` lives, and we access it only through this.
        unsafe { AtomicU8::from_ptr(&raw mut (*self.run.as_ptr()).immediate_exit) }
    }

    pub fn share_immediate_exit(&self) -> ImmediateExit {
        ImmediateExit {
            _mapping: self.fd.clone(),
            flag: self.immediate_exit().into(),
        }
    }

    /// Lets KVM finish the instruction that we served, without running the next.
    pub fn finish_instruction(&mut self) -> Result<(), Error> {
        self.immediate_exit().store(1, Ordering::SeqCst);
        self.enter(None).map(drop)
    }

    /// The part of the `kvm_run` page that KVM does not use.
    fn mailbox_address(&self) -> NonNull<Mailbox> {
        // SAFETY: the offset lies within the mapping.
        unsafe { self.run.byte_add(Mailbox::OFFSET).cast() }
    }

    /// What the bridge wrote during the last run.
    #[inline]
    pub fn mailbox(&self) -> &Mailbox {
        // SAFETY: it lies apart from `kvm_run`, any bits are valid in it, and it is written only
        // during `enter`, which needs `self` mutably.
        unsafe { self.mailbox_address().as_ref() }
    }

    /// With `bridge`, the run uses the bridge and asks it for these of [`Mailbox`]'s `WANT_` bits.
    #[inline(always)]
    pub fn run(&mut self, bridge: Option<u64>) -> Result<Exit, Error> {
        let Some(pin) = &mut self.pin else {
            return self.enter(bridge);
        };
        let written = self.csr_written.replace(Some(false)) == Some(true);
        (pin.before_run(&self.fd, written)).doing("keep a hart on its CPU")?;
        let exit = self.enter(bridge)?;
        if let Some(pin) = self.pin.as_mut().filter(|_| exit != Exit::Interrupted) {
            pin.note_guest_exit();
        }
        Ok(exit)
    }

    #[inline(always)]
    fn enter(&mut self, bridge: Option<u64>) -> Result<Exit, Error> {
        let mut mailbox = self.mailbox_address();
        // SAFETY: as in `mailbox`; no reference to it is alive, so the bridge may write it.
        let ran = unsafe {
            let spare = bridge.map_or([0; 3], |wanted| mailbox.as_mut().open(wanted));
            ioctls::run(&self.fd, spare)
        };
        match ran {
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

    /// The CSR of an [`Exit::Csr`].
    pub fn csr_number(&self) -> u64 {
        // SAFETY: as in `answer_sbi`.
        unsafe { (*self.run.as_ptr()).__bindgen_anon_1.riscv_csr.csr_num }
    }

    /// Keeps the next `KVM_RUN` from finishing the instruction of an [`Exit::Csr`].
    pub fn refuse_csr(&mut self) {
        // SAFETY: the mapping is live.
        unsafe { (*self.run.as_ptr()).exit_reason = KVM_EXIT_UNKNOWN }
    }

    pub fn answer_csr(&mut self, value: u64) {
        // SAFETY: as in `answer_sbi`.
        unsafe { (*self.run.as_ptr()).__bindgen_anon_1.riscv_csr.ret_value = value }
    }
}
