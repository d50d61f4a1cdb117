// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// The bridge's kernel side. docs/bridge.md explains it, and mailbox.rs is its other end.
//
// Every hook acts only on a thread that is inside KVM_RUN with our key among the call's spare
// arguments. It reads only that thread's own vCPU, and writes only that thread's own memory.

typedef unsigned long word;
#define SECTION(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline))

// The kernel offers the helpers below only to programs under a licence that it knows.
char licence_name[] SECTION("license") = "GPL and additional rights";

static void *(*const map_lookup_elem)(void *map, const void *key) = (void *)1;
static long (*const probe_write_user)(word to, const void *from, word size) = (void *)36;
static long (*const send_signal_thread)(word signal) = (void *)117;
static const char *(*const get_current_task_btf)(void) = (void *)158;
static const word *(*const task_pt_regs)(const char *task) = (void *)175;
// The kernel function bpf_rdonly_cast, once the installer has patched the calls. It lets plain
// loads read an address, safely and far faster than a helper would.
static const word *(*const rdonly_cast)(word address, word type) = (void *)0x7ea5ca57;

// Filled in by the installer (see settings.rs), the offsets from the running kernel's BTF.
const volatile struct {
    word key, call_signal, overflow_signal, type_of_words;
    word task_notifier, task_signals, task_sleeps, task_preemptions;
    word trap_cause;
    word vcpu_notifier, vcpu_a0, vcpu_pc, vcpu_mode, vcpu_sstatus, vcpu_sepc;
} settings;

enum { A0, A1, A2, A3, A4, A5, A6, A7, ARGUMENTS };
enum { FIRST_ARGUMENT = 10, SYS_IOCTL = 29, KVM_RUN = 0xae80, KVM_EXIT_SBI = 35, EINTR = 4 };
enum { ECALL_FROM_GUEST = 10, SSE = 0x535345, HSM = 0x48534d, BASE = 0x10, EXPERIMENTAL = 8 };
enum { HART_START = 0, HART_STOP = 1, BASE_PROBE = 3, SIGNAL_TRIES = 4096 };

struct call {
    word regs[ARGUMENTS], late;
};
// Padded, because the kernel copies fewer than nine words byte by byte.
struct mirror {
    word valid, pc, mode, a6, a7, sstatus, sepc, padding[2];
};
#define CALL_AT(syscall) ((syscall)[A4])
#define MIRROR_AT(syscall) ((syscall)[A4] + sizeof(struct call))

// The vCPU that last left its guest on this CPU.
struct recent {
    word vcpu, task, switches;
};
enum { PERCPU_ARRAY = 6 };
struct {
    unsigned type, key_size, value_size, entries, flags;
} recent_map SECTION("maps") = {PERCPU_ARRAY, sizeof(unsigned), sizeof(struct recent), 1, 0};

INLINE word field(const char *task, word offset) {
    return *(const volatile word *)(task + offset);
}

// Up to 32 words of kernel memory.
INLINE const word *at(word address) {
    return rdonly_cast(address, settings.type_of_words);
}

INLINE word switches(const char *task) {
    return field(task, settings.task_sleeps) + field(task, settings.task_preemptions);
}

INLINE volatile struct recent *recent(void) {
    const unsigned index = 0;
    return map_lookup_elem(&recent_map, &index);
}

// The arguments of the task's system call, if that is Hartbreak's KVM_RUN.
INLINE const word *our_syscall(const char *task) {
    const word *args = task_pt_regs(task) + FIRST_ARGUMENT;
    return args[A3] == settings.key && args[A7] == SYS_IOCTL && args[A1] == KVM_RUN ? args : 0;
}

// Runs on every exit from a guest, before KVM looks at it. KVM has preemption off here, so no other
// task can be parked inside this program, and the kernel never skips it as a recursion.
SECTION("raw_tracepoint/kvm_exit")
int hartbreak_call(const word *tracepoint) {
    const char *task = get_current_task_btf();
    // Only KVM_RUN comes here, so the key is enough.
    const word *syscall = task_pt_regs(task) + FIRST_ARGUMENT;
    if (syscall[A3] != settings.key)
        return 0;
    // While a thread runs a vCPU, the vCPU is on its list of preemption notifiers.
    const word vcpu = field(task, settings.task_notifier) - settings.vcpu_notifier;
    const word cause = *at(tracepoint[0] + settings.trap_cause);
    const word *guest = at(vcpu + settings.vcpu_a0);
    const word extension = guest[A7], function = guest[A6];
    // Most calls are KVM's alone, and should leave here at once.
    const word ours = extension == BASE ? function == BASE_PROBE
                                        : extension == SSE || extension == HSM || extension >> 24 == EXPERIMENTAL;
    if (cause == ECALL_FROM_GUEST && !ours)
        return 0;

    volatile struct recent *last = recent();
    if (!last)
        return 0;
    last->vcpu = vcpu;
    last->task = (word)task;
    last->switches = switches(task);
    const int wanted = extension == SSE || (extension == HSM && function <= HART_STOP) ||
                       (extension == BASE && guest[A0] == SSE);
    if (cause != ECALL_FROM_GUEST || !wanted)
        return 0;
    struct call call = {
        .regs = {guest[A0], guest[A1], guest[A2], guest[A3], guest[A4], guest[A5], function, extension},
        .late = 1,
    };

    // With a signal pending, KVM gives its own answer and then returns to us instead of the guest.
    // The kernel may send the signal by interrupting itself, so wait here until it has.
    for (int tries = 0; tries < SIGNAL_TRIES; tries++) {
        send_signal_thread(settings.call_signal);
        if (field(task, settings.task_signals) >> (settings.call_signal - 1) & 1) {
            call.late = 0;
            break;
        }
    }
    probe_write_user(CALL_AT(syscall), &call, sizeof(call));
    return 0;
}

// Runs as KVM_RUN returns, and saves the VMM its ioctls for the registers that an event needs. It
// may be skipped, or give up; the VMM then asks KVM.
SECTION("raw_tracepoint/kvm_userspace_exit")
int hartbreak_regs(const word *tracepoint) {
    const char *task = get_current_task_btf();
    volatile struct recent *last = recent();
    if (!last)
        return 0;
    const word vcpu = last->vcpu;
    if (last->task != (word)task)
        return 0;
    last->task = 0;
    // If the task has had the CPU all along, the vCPU is the one that this very system call holds.
    const word then = last->switches;
    if (then != switches(task))
        return 0;
    const word *syscall = our_syscall(task);
    if (!syscall || ((int)tracepoint[1] != -EINTR && (unsigned)tracepoint[0] != KVM_EXIT_SBI))
        return 0;

    const word *guest = at(vcpu + settings.vcpu_a0);
    const struct mirror mirror = {
        .valid = 1,
        .pc = *at(vcpu + settings.vcpu_pc),
        .mode = *at(vcpu + settings.vcpu_mode),
        .a6 = guest[A6],
        .a7 = guest[A7],
        .sstatus = *at(vcpu + settings.vcpu_sstatus),
        .sepc = *at(vcpu + settings.vcpu_sepc),
    };
    probe_write_user(MIRROR_AT(syscall), &mirror, sizeof(mirror));
    return 0;
}

// Runs when a counter of KVM's own PMU overflows, in the interrupt that took the guest off the CPU.
SECTION("kprobe/kvm_riscv_pmu_overflow")
int hartbreak_pmu(void) {
    const word *syscall = our_syscall(get_current_task_btf());
    if (syscall && syscall[A5])
        send_signal_thread(settings.overflow_signal);
    return 0;
}
