//! The vCPU ioctls that kvm-ioctls lacks on RISC-V, or wraps in a way that does not serve us.

use std::io;
use std::os::fd::AsRawFd;

use kvm_bindings::{KVM_INTERRUPT_SET, KVM_INTERRUPT_UNSET, KVMIO, kvm_interrupt, kvm_reg_list};
use kvm_ioctls::VcpuFd;
use vmm_sys_util::ioctl::ioctl_with_ref;
use vmm_sys_util::{ioctl_io_nr, ioctl_iow_nr, ioctl_iowr_nr};

ioctl_io_nr!(KVM_RUN, KVMIO, 0x80);
ioctl_iow_nr!(KVM_INTERRUPT, KVMIO, 0x86, kvm_interrupt);
ioctl_iowr_nr!(KVM_GET_REG_LIST, KVMIO, 0xb0, kvm_reg_list);

/// The crate's `run` decodes neither SBI nor CSR exits, and wants the descriptor to itself. KVM
/// ignores the system call's `spare` arguments; the bridge reads them.
#[inline]
pub fn run(vcpu: &VcpuFd, spare: [u64; 3]) -> io::Result<()> {
    let (fd, [a3, a4, a5]) = (i64::from(vcpu.as_raw_fd()), spare);
    // SAFETY: KVM and the bridge write only the `kvm_run` mapping.
    check(unsafe { libc::syscall(libc::SYS_ioctl, fd, KVM_RUN(), 0_u64, a3, a4, a5) })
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

fn check(result: impl Into<i64>) -> io::Result<()> {
    if result.into() < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(())
    }
}
