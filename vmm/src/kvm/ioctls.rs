//! The vCPU ioctls that kvm-ioctls lacks on RISC-V, or wraps in a way that does not serve us.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd};

use kvm_bindings::{
    KVM_GUESTDBG_ENABLE, KVMIO, kvm_guest_debug, kvm_interrupt, kvm_one_reg, kvm_reg_list,
    kvm_signal_mask,
};
use kvm_ioctls::VcpuFd;
use rustix::ioctl::{Updater, ioctl};
use vmm_sys_util::ioctl::ioctl_with_ref;
use vmm_sys_util::{ioctl_io_nr, ioctl_iow_nr, ioctl_iowr_nr};
use vsbi::abi::low_word;

use super::RegId;
use super::abi::*;
use crate::sys::check;

ioctl_io_nr!(KVM_RUN, KVMIO, 0x80);
ioctl_io_nr!(KVM_GET_STATS_FD, KVMIO, 0xce);
ioctl_iow_nr!(KVM_INTERRUPT, KVMIO, 0x86, kvm_interrupt);
ioctl_iow_nr!(KVM_SET_SIGNAL_MASK, KVMIO, 0x8b, kvm_signal_mask);
ioctl_iowr_nr!(KVM_GET_REG_LIST, KVMIO, 0xb0, kvm_reg_list);
ioctl_iow_nr!(KVM_SET_GUEST_DEBUG, KVMIO, 0x9b, kvm_guest_debug);

const KVM_GET_ONE_REG: u32 = rustix::ioctl::opcode::write::<kvm_one_reg>(0xae, 0xab);
pub const KVM_SET_ONE_REG: u32 = rustix::ioctl::opcode::write::<kvm_one_reg>(0xae, 0xac);

/// The crate's `run` decodes neither SBI nor CSR exits, and wants the descriptor to itself. KVM
/// ignores the system call's `spare` arguments; the BPF bridge reads them.
///
/// # Safety
/// `spare` must be zeros, or name a mailbox that the bridge may write.
pub unsafe fn run(vcpu: &VcpuFd, [a3, a4, a5]: [u64; 3]) -> io::Result<()> {
    let fd = vcpu.as_raw_fd();
    // SAFETY: KVM writes only the `kvm_run` mapping, and the caller vouches for the mailbox.
    check(unsafe { libc::syscall(libc::SYS_ioctl, fd, KVM_RUN(), 0_u64, a3, a4, a5) })
}

/// Reads a register of any width into `words`, or writes it from there. Too few are an error.
#[inline]
pub fn move_register(vcpu: &VcpuFd, id: RegId, words: &mut [u64], write: bool) -> io::Result<()> {
    if id.bytes() > size_of_val(words) {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    let register = &mut kvm_one_reg {
        id: id.0,
        addr: words.as_mut_ptr() as u64,
    };
    // SAFETY: the descriptor is open. KVM reads one `kvm_one_reg`, and moves as many bytes as the ID says.
    // An `Updater` tells the compiler that the call may write memory, which a `Setter` would deny.
    unsafe {
        let fd = BorrowedFd::borrow_raw(vcpu.as_raw_fd());
        match write {
            true => Ok(ioctl(fd, Updater::<KVM_SET_ONE_REG, _>::new(register))?),
            false => Ok(ioctl(fd, Updater::<KVM_GET_ONE_REG, _>::new(register))?),
        }
    }
}

/// Has the signals of `set` blocked while the vCPU runs, whatever its thread blocks at other times.
pub fn set_signal_mask(vcpu: &VcpuFd, set: u64) -> io::Result<()> {
    let length_and_set = [8, low_word(set), low_word(set >> 32)];
    // SAFETY: KVM reads the length, and that many bytes behind it.
    check(unsafe { ioctl_with_ref(vcpu, KVM_SET_SIGNAL_MASK(), &length_and_set) })
}

/// Sets the level of a hart's external interrupt. Any thread may call this while the hart runs.
pub fn interrupt(vcpu: &VcpuFd, level: bool) -> io::Result<()> {
    let irq = if level {
        KVM_INTERRUPT_SET
    } else {
        KVM_INTERRUPT_UNSET
    };
    // SAFETY: KVM reads one `kvm_interrupt`.
    check(unsafe { ioctl_with_ref(vcpu, KVM_INTERRUPT(), &kvm_interrupt { irq }) })
}

/// The IDs of all of a vCPU's registers. The crate's list holds too few.
pub fn register_list(vcpu: &VcpuFd) -> io::Result<Vec<u64>> {
    let mut list = vec![0; 1024];
    list[0] = list.len() as u64 - 1;
    // SAFETY: KVM reads the count in the first word, and writes it and at most that many more.
    check(unsafe { libc::ioctl(vcpu.as_raw_fd(), KVM_GET_REG_LIST(), list.as_mut_ptr()) })?;
    let ids = (0..list[0]).zip(&list[1..]);
    Ok(ids.map(|(_, &id)| id).collect())
}

pub fn set_guest_debug(vcpu: &VcpuFd, on: bool) -> io::Result<()> {
    let debug = kvm_guest_debug {
        control: if on { KVM_GUESTDBG_ENABLE } else { 0 },
        ..Default::default()
    };
    // SAFETY: KVM reads one `kvm_guest_debug`.
    check(unsafe { ioctl_with_ref(vcpu, KVM_SET_GUEST_DEBUG(), &debug) })
}

pub fn statistics(vcpu: &VcpuFd) -> io::Result<File> {
    // SAFETY: the call takes no pointer, and the descriptor that it returns is new.
    unsafe {
        let fd = vmm_sys_util::ioctl::ioctl(vcpu, KVM_GET_STATS_FD());
        check(fd).map(|()| File::from_raw_fd(fd))
    }
}
