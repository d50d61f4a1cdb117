//! The system calls that a running VM needs. None of them opens or changes a path, makes a socket or
//! a process, or makes memory executable.

use libc::*;
use perf_event_open_sys::bindings as perf;
use vsbi::abi::low_word;

use super::filter::Pattern;
use super::filter::Rule::{self, AllowIf};
use crate::sys::SYS_RISCV_FLUSH_ICACHE;
use crate::sys::signals::{F_SETOWN_EX, F_SETSIG};

#[rustfmt::skip]
const ALWAYS: &[c_long] = &[
    // Descriptors that were opened before the sandbox, or passed to us since.
    SYS_read, SYS_write, SYS_readv, SYS_writev, SYS_pread64, SYS_pwrite64, SYS_preadv, SYS_pwritev,
    SYS_preadv2, SYS_pwritev2, SYS_lseek, SYS_fstat, SYS_fdatasync, SYS_fsync, SYS_ftruncate,
    SYS_fallocate, SYS_fadvise64, SYS_fstatfs, SYS_getcwd, SYS_close,
    // The event loop and its sockets.
    SYS_epoll_ctl, SYS_epoll_pwait, SYS_ppoll, SYS_eventfd2, SYS_accept4, SYS_recvmsg, SYS_recvfrom,
    SYS_sendto, SYS_shutdown, SYS_epoll_create1,
    // Memory.
    SYS_brk, SYS_munmap, SYS_mremap, SYS_madvise, SYS_memfd_create, SYS_RISCV_FLUSH_ICACHE,
    // Threads and signals.
    SYS_futex, SYS_sched_yield, SYS_set_robust_list, SYS_rseq, SYS_sigaltstack, SYS_sched_getaffinity,
    SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_restart_syscall, SYS_gettid, SYS_getpid,
    SYS_rt_sigtimedwait, SYS_getcpu, SYS_getpgid, SYS_wait4, SYS_exit, SYS_exit_group,
    // Time and entropy.
    SYS_clock_gettime, SYS_clock_nanosleep, SYS_timer_create, SYS_timer_settime, SYS_timer_delete,
    SYS_timerfd_create, SYS_timerfd_settime, SYS_getrusage, SYS_getrandom,
];

pub fn rules(hottest_ioctl: u32) -> Vec<(u32, Rule)> {
    let masked = |mask, value| Pattern { mask, value };
    let exactly = |value| masked(u32::MAX, value);
    let equal_to = |value: &c_int| exactly(value.cast_unsigned());
    let one_of = |values: &[c_int]| values.iter().map(equal_to).collect();
    let all_of = |bits: c_int| vec![masked(bits.cast_unsigned(), bits.cast_unsigned())];
    let no_exec = || AllowIf(2, vec![masked(PROT_EXEC.cast_unsigned(), 0)]);

    let hottest = exactly(hottest_ioctl);
    // A reboot builds a whole new VM, so every KVM ioctl is needed. The terminal's TIOCSTI is not.
    let kvm = masked(0xff00, kvm_bindings::KVMIO << 8);
    let terminal = [TCGETS, TCSETS, TCGETS2, TCSETS2, TIOCGPGRP].map(low_word);
    let others = [FIONBIO, TUNSETOFFLOAD].map(low_word);
    let others = [
        &terminal[..],
        &others,
        &[perf::ENABLE, perf::DISABLE, perf::PERIOD],
    ]
    .concat();
    let ioctls = [hottest, kvm]
        .into_iter()
        .chain(others.into_iter().map(exactly));
    let flags = [F_GETFD, F_GETFL, F_SETFL, F_DUPFD_CLOEXEC];
    let fcntls = [flags, [F_GETLEASE, F_SETLEASE, F_SETOWN_EX, F_SETSIG]];

    let judged = [
        (SYS_ioctl, AllowIf(1, ioctls.collect())),
        (SYS_mmap, no_exec()),
        (SYS_mprotect, no_exec()),
        (SYS_clone, AllowIf(0, all_of(CLONE_THREAD))),
        (SYS_prctl, AllowIf(0, one_of(&[PR_SET_NAME]))),
        (SYS_tgkill, AllowIf(0, vec![exactly(std::process::id())])),
        // A network's thread gives way to the vCPUs.
        (SYS_sched_setscheduler, AllowIf(1, one_of(&[SCHED_BATCH]))),
        // A hart pins itself around writes of CSRs.
        (SYS_sched_setaffinity, AllowIf(0, one_of(&[0]))),
        // A counter is opened on the calling thread.
        (SYS_perf_event_open, AllowIf(1, one_of(&[0]))),
        (SYS_fcntl, AllowIf(1, one_of(fcntls.as_flattened()))),
        // These are how std and glibc look at a descriptor. No filter can check that the path is empty.
        (SYS_statx, AllowIf(2, all_of(AT_EMPTY_PATH))),
        (SYS_newfstatat, AllowIf(3, all_of(AT_EMPTY_PATH))),
        // Nor can it read clone3's arguments; glibc falls back on clone.
        (SYS_clone3, Rule::Fail(ENOSYS)),
        // glibc looks in /proc and /sys for hints, and does without.
        (SYS_openat, Rule::Fail(EACCES)),
    ];
    let rules = judged
        .into_iter()
        .chain(ALWAYS.iter().map(|&number| (number, Rule::Allow)));
    rules
        .map(|(number, rule)| (low_word(number.cast_unsigned()), rule))
        .collect()
}
