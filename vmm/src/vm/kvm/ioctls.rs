//! The vCPU ioctls that kvm-ioctls lacks on RISC-V, or wraps in a way that does not serve us.

use std::arch::asm;
use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, FromRawFd};

use kvm_bindings::*;
use kvm_ioctls::VcpuFd;
use vmm_sys_util::ioctl::ioctl_with_ref;
use vmm_sys_util::{errno, ioctl_io_nr, ioctl_iow_nr, ioctl_iowr_nr};
use vsbi::abi::low_word;

ioctl_io_nr!(KVM_RUN, KVMIO, 0x80);
ioctl_io_nr!(KVM_GET_STATS_FD, KVMIO, 0xce);
ioctl_iow_nr!(KVM_INTERRUPT, KVMIO, 0x86, kvm_interrupt);
ioctl_iow_nr!(KVM_SET_SIGNAL_MASK, KVMIO, 0x8b, kvm_signal_mask);
ioctl_iow_nr!(KVM_GET_ONE_REG, KVMIO, 0xab, kvm_one_reg);
ioctl_iow_nr!(KVM_SET_ONE_REG, KVMIO, 0xac, kvm_one_reg);
ioctl_iowr_nr!(KVM_GET_REG_LIST, KVMIO, 0xb0, kvm_reg_list);
ioctl_iow_nr!(KVM_SET_GUEST_DEBUG, KVMIO, 0x9b, kvm_guest_debug);

/// Spare arguments that nobody reads.
const UNUSED: [MaybeUninit<u64>; 3] = [MaybeUninit::uninit(); 3];

/// An event takes up to seventeen ioctls, so these go without libc's wrapper and `errno`.
///
/// # Safety
/// `argument` must be what `request` takes.
#[inline(always)]
unsafe fn ioctl(
    vcpu: &VcpuFd,
    request: u64,
    argument: u64,
    [a3, a4, a5]: [MaybeUninit<u64>; 3],
) -> errno::Result<()> {
    let mut result = i64::from(vcpu.as_raw_fd());
    // SAFETY: Linux changes no register but `a0`, and the caller vouches for the memory.
    unsafe {
        asm!("ecall", inout("a0") result, in("a1") request, in("a2") argument, in("a3") a3,
            in("a4") a4, in("a5") a5, in("a7") libc::SYS_ioctl, options(nostack));
    }
    match result {
        0.. => Ok(()),
        _ => Err(errno::Error::new(
            low_word(result.unsigned_abs()).cast_signed(),
        )),
    }
}

/// The crate's `run` decodes neither SBI nor CSR exits, and wants the descriptor to itself. KVM
/// ignores the system call's `spare` arguments; the bridge reads them.
///
/// # Safety
/// `spare` must be zeros, or name a mailbox that the bridge may write.
#[inline]
pub unsafe fn run(vcpu: &VcpuFd, spare: [u64; 3]) -> errno::Result<()> {
    // SAFETY: KVM writes only the `kvm_run` mapping, and the caller vouches for the mailbox.
    unsafe { ioctl(vcpu, KVM_RUN(), 0, spare.map(MaybeUninit::new)) }
}

/// Reads a register of up to 64 bits into `value`, or writes it from there.
#[inline]
pub fn move_register(vcpu: &VcpuFd, id: u64, value: &mut u64, write: bool) -> errno::Result<()> {
    if id & KVM_REG_SIZE_MASK > KVM_REG_SIZE_U64 {
        return Err(errno::Error::new(libc::EINVAL));
    }
    let register = kvm_one_reg {
        id,
        addr: std::ptr::from_mut(value) as u64,
    };
    let request = if write {
        KVM_SET_ONE_REG()
    } else {
        KVM_GET_ONE_REG()
    };
    // SAFETY: KVM reads one `kvm_one_reg`, and moves as many bytes as the ID says.
    unsafe { ioctl(vcpu, request, &raw const register as u64, UNUSED) }
}

/// Has the signals of `set` blocked while the vCPU runs, whatever its thread blocks at other times.
pub fn set_signal_mask(vcpu: &VcpuFd, set: u64) -> errno::Result<()> {
    let length_and_set = [8, low_word(set), low_word(set >> 32)];
    // SAFETY: KVM reads the length, and that many bytes behind it.
    unsafe {
        ioctl(
            vcpu,
            KVM_SET_SIGNAL_MASK(),
            length_and_set.as_ptr() as u64,
            UNUSED,
        )
    }
}

/// Sets the level of a hart's external interrupt. Any thread may call this while the hart runs.
pub fn interrupt(vcpu: &VcpuFd, level: bool) -> io::Result<()> {
    let irq = if level {
        KVM_INTERRUPT_SET
    } else {
        KVM_INTERRUPT_UNSET
    }
    .cast_unsigned();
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

fn check(result: impl Into<i64>) -> io::Result<()> {
    if result.into() < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(())
    }
}
