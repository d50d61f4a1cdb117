//! One vCPU: its registers, and its exits as a type.

use std::cell::Cell;
use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use kvm_bindings::*;
use kvm_ioctls::{VcpuFd, VmFd};
use vsbi::platform::Call;

use super::pin::CpuPin;
use super::reset_marker::ResetMarker;
use super::{Context, Error, RegId, ioctls, release};
use crate::arch::SSTATUS_FS;
use crate::sys::signals;

/// An SBI call that is ours to serve, laid out as in `kvm_run`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct SbiCall {
    pub extension: u64,
    pub call: Call,
}

/// A load or a store outside RAM.
#[derive(Clone, Copy, Debug)]
pub struct MmioAccess {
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
    /// See [`KvmVcpu::sbi_call`], and answer with [`KvmVcpu::answer_sbi`].
    Sbi,
    /// The bridge stopped the hart right after an SBI call, which KVM has answered and finished.
    Bridged,
    /// The bridge saw a call, but could not bring it to us before the guest went on.
    BridgeMissed,
    /// See [`KvmVcpu::mmio_access`], and answer a load with [`KvmVcpu::answer_load`].
    Mmio,
    /// An access to [`KvmVcpu::csr_number`]. Answer with [`KvmVcpu::answer_csr`] or [`KvmVcpu::refuse_csr`].
    Csr,
    PowerOff,
    /// A power-off with a system failure as its reason.
    Failure,
    Reboot,
    /// An `ebreak`, with the pc still on it. See [`KvmVcpu::trap_breakpoints`].
    Breakpoint,
    /// A fetch, an atomic or an FP access outside RAM, none of which KVM can emulate.
    OutsideRam,
    /// Anything else. See [`KvmVcpu::exit_reason`].
    Other,
}

/// Only the thread that runs a vCPU has this, so only that thread touches its registers.
pub struct KvmVcpu {
    pub(super) fd: Arc<VcpuFd>,
    page: Arc<RunPage>,
    /// Tells that the hart has been started. A VM's only hart has none.
    pub reset_marker: Option<ResetMarker>,
    /// On a host that can lose CSR writes.
    pin: Option<CpuPin>,
    /// A CSR has been written since the last run. Before the first, there is nothing to lose.
    csr_written: Cell<Option<bool>>,
    /// From Linux 6.16 a reset, and so every `hart_start`, leaves `scounteren` at 0 instead of 7.
    pub zeroes_scounteren: bool,
}

// SAFETY: the ID of the pin's timer is tied to no thread.
unsafe impl Send for KvmVcpu {}

/// The `kvm_run` mapping. A signal handler writes one byte of it, so we make no reference to the whole.
struct RunPage {
    _owner: Arc<VcpuFd>,
    run: *mut kvm_run,
}

// SAFETY: the mapping is tied to no thread.
unsafe impl Send for RunPage {}
// SAFETY: all that is shared is the atomic `immediate_exit`.
unsafe impl Sync for RunPage {}

impl AsRef<AtomicU8> for RunPage {
    fn as_ref(&self) -> &AtomicU8 {
        // SAFETY: the byte is mapped while `self` lives, and we access it only through this.
        unsafe { AtomicU8::from_ptr(&raw mut (*self.run).immediate_exit) }
    }
}

impl KvmVcpu {
    pub(super) fn new(vm: &VmFd, hart: usize) -> Result<Self, Error> {
        let mut fd = vm.create_vcpu(hart as u64).context("create a vCPU")?;
        // Only the address is kept: the reference covers less than the page, and would not last.
        let run =
            std::ptr::with_exposed_provenance_mut(std::ptr::from_mut(fd.get_kvm_run()).addr());
        let fd = Arc::new(fd);
        let mut vcpu = Self {
            page: Arc::new(RunPage {
                _owner: fd.clone(),
                run,
            }),
            fd,
            reset_marker: None,
            pin: release::is_at_least(7, 1).then(CpuPin::default),
            csr_written: Cell::new(None),
            zeroes_scounteren: false,
        };
        vcpu.zeroes_scounteren = vcpu.get(RegId::SCOUNTEREN)? == 0;
        Ok(vcpu)
    }

    /// Points the boot hart at a loaded kernel, in the state that OpenSBI would leave it in.
    pub fn setup_boot_regs(&self, entry: u64, fdt: u64) -> Result<(), Error> {
        self.open_user_access()?;
        self.set(RegId::SSTATUS, SSTATUS_FS)?;
        self.set(RegId::PC, entry)?;
        self.set(RegId::A1, fdt)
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

    fn note_write(&self, reg: RegId) {
        if reg.is_hardware_csr() {
            self.csr_written.update(|written| written.map(|_| true));
        }
    }

    #[inline]
    pub fn get(&self, reg: RegId) -> Result<u64, Error> {
        let mut value = [0];
        ioctls::move_register(&self.fd, reg, &mut value, false).context("read a register")?;
        Ok(value[0])
    }

    #[inline]
    pub fn set(&self, reg: RegId, value: u64) -> Result<(), Error> {
        self.set_words(reg, &mut [value])
    }

    /// Writes a register of any width.
    #[inline]
    pub fn set_words(&self, reg: RegId, words: &mut [u64]) -> Result<(), Error> {
        self.note_write(reg);
        ioctls::move_register(&self.fd, reg, words, true).context("write a register")
    }

    pub fn block_while_running(&self, signals: u64) -> Result<(), Error> {
        ioctls::set_signal_mask(&self.fd, signals).context("set a hart's signal mask")
    }

    /// Whether the hart is in the HSM's stopped state.
    pub fn is_stopped(&self) -> Result<bool, Error> {
        let state = self.fd.get_mp_state().context("tell whether a hart runs")?;
        Ok(state.mp_state == KVM_MP_STATE_STOPPED)
    }

    /// Whether an `ebreak` exits to us, instead of trapping in the guest.
    pub fn trap_breakpoints(&self, on: bool) -> Result<(), Error> {
        // This is a bit of `hedeleg`, which KVM loads along with the guest's CSRs.
        self.note_write(RegId::SSTATUS);
        ioctls::set_guest_debug(&self.fd, on).context("catch breakpoints")
    }

    /// While this is nonzero, `KVM_RUN` finishes the last instruction and returns at once.
    pub fn immediate_exit(&self) -> &AtomicU8 {
        (*self.page).as_ref()
    }

    /// Has the calling thread's signals set [`KvmVcpu::immediate_exit`].
    pub fn make_current(&self) {
        signals::set_current_vcpu(self.page.clone());
    }

    /// Lets KVM finish the instruction that we served, without running the next.
    pub fn finish_instruction(&mut self) -> Result<(), Error> {
        self.immediate_exit().store(1, Ordering::SeqCst);
        // SAFETY: there are no spare arguments.
        match unsafe { ioctls::run(&self.fd, [0; 3]) } {
            Err(error) if error.kind() == ErrorKind::Interrupted => Ok(()),
            result => result.context("finish an instruction"),
        }
    }

    /// The start of the `kvm_run` page, whose tail KVM does not use.
    pub(super) fn run_page(&self) -> *mut u8 {
        self.page.run.cast()
    }

    /// `KVM_RUN`
    pub fn run(&mut self) -> Result<Exit, Error> {
        // SAFETY: there are no spare arguments.
        unsafe { self.run_with([0; 3]) }
    }

    /// # Safety
    /// As for [`ioctls::run`].
    #[inline(always)]
    pub(super) unsafe fn run_with(&mut self, spare: [u64; 3]) -> Result<Exit, Error> {
        if let Some(pin) = &mut self.pin {
            let written = self.csr_written.replace(Some(false)) == Some(true);
            (pin.before_run(&self.fd, written)).context("keep a hart on its CPU")?;
        }
        // SAFETY: the caller vouches for `spare`.
        let exit = match unsafe { ioctls::run(&self.fd, spare) } {
            // SAFETY: KVM_RUN has just succeeded.
            Ok(()) => unsafe { self.decode_exit() },
            Err(error) if error.raw_os_error() == Some(libc::EINTR) => {
                return Ok(Exit::Interrupted);
            }
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => Exit::OutsideRam,
            Err(error) => return Err(error).context("run a hart"),
        };
        self.pin.iter_mut().for_each(CpuPin::note_guest_exit);
        Ok(exit)
    }

    /// # Safety
    /// `exit_reason` must name the member of the union that KVM filled.
    unsafe fn decode_exit(&self) -> Exit {
        let run = self.page.run;
        // SAFETY: the mapping is live, KVM writes it only during KVM_RUN, and the caller vouches
        // for the member.
        unsafe {
            let exit = &(*run).__bindgen_anon_1;
            match self.exit_reason() {
                KVM_EXIT_RISCV_SBI => Exit::Sbi,
                KVM_EXIT_MMIO => Exit::Mmio,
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
        unsafe { (*self.page.run).exit_reason }
    }

    /// The access of an [`Exit::Mmio`].
    pub fn mmio_access(&self) -> MmioAccess {
        // SAFETY: as in `answer_sbi`.
        let mmio = unsafe { (*self.page.run).__bindgen_anon_1.mmio };
        MmioAccess {
            address: mmio.phys_addr,
            bytes: mmio.len.min(8) as usize,
            data: (mmio.is_write != 0).then_some(mmio.data),
        }
    }

    /// The call of an [`Exit::Sbi`].
    #[inline]
    pub fn sbi_call(&self) -> &SbiCall {
        // SAFETY: the member begins with the same words, any bits are valid in them, and KVM writes
        // them only during KVM_RUN, which needs `self`.
        unsafe { &*(&raw const (*self.page.run).__bindgen_anon_1.riscv_sbi).cast() }
    }

    /// What the call returns in `a0` and `a1`.
    pub fn answer_sbi(&mut self, registers: [u64; 2]) {
        // SAFETY: the mapping is live, and any bits are valid in any member of the union.
        unsafe { (*self.page.run).__bindgen_anon_1.riscv_sbi.ret = registers }
    }

    pub fn answer_load(&mut self, data: [u8; 8]) {
        // SAFETY: as in `answer_sbi`.
        unsafe { (*self.page.run).__bindgen_anon_1.mmio.data = data }
    }

    /// The CSR of an [`Exit::Csr`].
    pub fn csr_number(&self) -> u64 {
        // SAFETY: as in `answer_sbi`.
        unsafe { (*self.page.run).__bindgen_anon_1.riscv_csr.csr_num }
    }

    /// Keeps the next `KVM_RUN` from finishing the instruction of an [`Exit::Csr`].
    pub fn refuse_csr(&mut self) {
        // SAFETY: the mapping is live.
        unsafe { (*self.page.run).exit_reason = KVM_EXIT_UNKNOWN }
    }

    pub fn answer_csr(&mut self, value: u64) {
        // SAFETY: as in `answer_sbi`.
        unsafe { (*self.page.run).__bindgen_anon_1.riscv_csr.ret_value = value }
    }
}
