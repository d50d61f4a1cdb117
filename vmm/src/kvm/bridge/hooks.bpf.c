// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// The bridge's kernel side. docs/bridge.md explains it, and bpf.rs is its other end.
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
const volatile struct settings {
    word key, call_signal, overflow_signal, kick_signal, type_of_words;
    word task_notifier, task_signals, task_sleeps, task_preemptions;
    word trap_cause;
    word vcpu_notifier, vcpu_a0, vcpu_pc, vcpu_mode, vcpu_sstatus, vcpu_sepc;
} settings;
typedef const volatile struct settings *fitted;

// The compiler would form the address anew for each setting, which takes RISC-V seven instructions.
INLINE fitted fit(void) {
    fitted address = &settings;
    __asm__("" : "+r"(address));
    return address;
}

enum { A0, A1, A2, A3, A4, A5, A6, A7 };
enum { FIRST_ARGUMENT = 10, SYS_IOCTL = 29, KVM_RUN = 0xae80, KVM_EXIT_MMIO = 6 };
enum { ECALL_FROM_GUEST = 10, EXPERIMENTAL = 8, SIGNAL_TRIES = 4096 };
enum { BASE = 0x10, HSM = 0x48534d, PMU = 0x504d55, SSE = 0x535345, TIME = 0x54494d45 };
enum { LEGACY_PUTCHAR = 1, LEGACY_GETCHAR = 2, LEGACY_SHUTDOWN = 8 };
enum { BASE_PROBE = 3, HART_STOP = 1, SET_TIMER = 0 };
enum { PMU_CONFIG = 2, PMU_STOP = 4, PMU_SET_SNAPSHOT = 7, PMU_STOP_RESET = 1 };
enum { WANT_OVERFLOWS = 1, WANT_TIMER = 2 };

// The mailbox holds a call, and behind it a mirror.
struct call {
    word extension, function, arguments[A6], late;
};
// Padded, because the kernel copies fewer than nine words byte by byte.
struct mirror {
    word valid, pc, mode, a6, a7, sstatus, sepc, padding[2];
};

// The vCPU that last left its guest on this CPU.
struct recent {
    word vcpu, task, switches, mailbox;
};
enum { PERCPU_ARRAY = 6 };
struct {
    unsigned type, key_size, value_size, entries, flags;
} recent_map SECTION("maps") = {PERCPU_ARRAY, sizeof(unsigned), sizeof(struct recent), 1, 0};

INLINE word field(const char *task, word offset) {
    return *(const volatile word *)(task + offset);
}

// Up to 32 words of kernel memory.
INLINE const word *at(fitted to, word address) {
    return rdonly_cast(address, to->type_of_words);
}

INLINE word switches(fitted to, const char *task) {
    return field(task, to->task_sleeps) + field(task, to->task_preemptions);
}

INLINE volatile struct recent *recent(void) {
    const unsigned index = 0;
    return map_lookup_elem(&recent_map, &index);
}

INLINE int remember(fitted to, const char *task, word vcpu, word mailbox) {
    volatile struct recent *last = recent();
    if (last) {
        last->vcpu = vcpu;
        last->mailbox = mailbox;
        last->task = (word)task;
        last->switches = switches(to, task);
    }
    return 0;
}

// The arguments of the task's system call.
INLINE const word *syscall_of(const char *task) {
    return task_pt_regs(task) + FIRST_ARGUMENT;
}

// The extensions that KVM lacks, and the VMM serves.
INLINE int is_served(word extension) {
    return extension == SSE || extension == LEGACY_PUTCHAR || extension == LEGACY_GETCHAR ||
           extension == LEGACY_SHUTDOWN;
}

// Whether the VMM has to serve the guest's call, or to know that KVM has.
INLINE int is_forwarded(const word *guest, word wanted) {
    const word function = guest[A6];
    switch (guest[A7]) {
    case BASE:
        return function == BASE_PROBE && is_served(guest[A0]);
    case HSM:
        return function <= HART_STOP;
    case PMU:
        return function == PMU_CONFIG || function == PMU_SET_SNAPSHOT ||
               (function == PMU_STOP && (guest[A2] & PMU_STOP_RESET));
    case TIME:
        return function == SET_TIMER && (wanted & WANT_TIMER);
    default:
        return is_served(guest[A7]);
    }
}

// Runs on every exit from a guest, before KVM looks at it. KVM has preemption off here, so no other
// task can be parked inside this program, and the kernel never skips it as a recursion.
SECTION("raw_tracepoint/kvm_exit")
int hartbreak_call(const word *tracepoint) {
    const fitted to = fit();
    const char *task = get_current_task_btf();
    // Only KVM_RUN comes here, so the key is enough.
    const word *syscall = syscall_of(task);
    if (syscall[A3] != to->key)
        return 0;
    // While a thread runs a vCPU, the vCPU is on its list of preemption notifiers.
    const word vcpu = field(task, to->task_notifier) - to->vcpu_notifier;
    const word mailbox = syscall[A4];
    const word *guest = at(to, vcpu + to->vcpu_a0);
    const word extension = guest[A7], function = guest[A6];
    // A call to the alias comes to the VMM by itself, and so may any exit that is no call.
    if (extension >> 24 == EXPERIMENTAL || *at(to, tracepoint[0] + to->trap_cause) != ECALL_FROM_GUEST)
        return remember(to, task, vcpu, mailbox);
    // Most calls are KVM's alone, and should leave here at once.
    if (!is_forwarded(guest, syscall[A5]))
        return 0;
    remember(to, task, vcpu, mailbox);
    struct call call = {
        .extension = extension,
        .function = function,
        .arguments = {guest[A0], guest[A1], guest[A2], guest[A3], guest[A4], guest[A5]},
        .late = 1,
    };

    // With a signal pending, KVM gives its own answer and then returns to us instead of the guest.
    // The kernel may send the signal by interrupting itself, so wait here until it has.
    for (word tries = 0; tries < SIGNAL_TRIES; tries++) {
        send_signal_thread(to->call_signal);
        if (field(task, to->task_signals) >> (to->call_signal - 1) & 1) {
            call.late = 0;
            break;
        }
    }
    probe_write_user(mailbox, &call, sizeof(call));
    return 0;
}

// Runs as KVM_RUN returns, and saves the VMM its ioctls for the registers that an event needs. It
// may be skipped, or give up; the VMM then asks KVM.
SECTION("raw_tracepoint/kvm_userspace_exit")
int hartbreak_regs(const word *tracepoint) {
    const fitted to = fit();
    const char *task = get_current_task_btf();
    volatile struct recent *last = recent();
    if (!last)
        return 0;
    const word vcpu = last->vcpu, mailbox = last->mailbox;
    if (last->task != (word)task)
        return 0;
    last->task = 0;
    // If the task has had the CPU all along, both are those of this very system call.
    const word then = last->switches;
    if (then != switches(to, task))
        return 0;
    if (tracepoint[0] == KVM_EXIT_MMIO)
        return 0;

    const word *guest = at(to, vcpu + to->vcpu_a0);
    const struct mirror mirror = {
        .valid = 1,
        .pc = *at(to, vcpu + to->vcpu_pc),
        .mode = *at(to, vcpu + to->vcpu_mode),
        .a6 = guest[A6],
        .a7 = guest[A7],
        .sstatus = *at(to, vcpu + to->vcpu_sstatus),
        .sepc = *at(to, vcpu + to->vcpu_sepc),
    };
    probe_write_user(mailbox + sizeof(struct call), &mirror, sizeof(mirror));
    return 0;
}

INLINE int is_our_run(fitted to, const word *syscall) {
    return syscall[A3] == to->key && syscall[A7] == SYS_IOCTL && syscall[A1] == KVM_RUN;
}

// Runs when a counter of KVM's own PMU overflows, in the interrupt that took the guest off the CPU.
SECTION("kprobe/kvm_riscv_pmu_overflow")
int hartbreak_pmu(void) {
    const fitted to = fit();
    const word *syscall = syscall_of(get_current_task_btf());
    if (is_our_run(to, syscall) && (syscall[A5] & WANT_OVERFLOWS))
        send_signal_thread(to->overflow_signal);
    return 0;
}

// Runs as KVM resets a hart that another has started, so that KVM_RUN returns before the hart's
// first instruction.
SECTION("kprobe/kvm_riscv_vcpu_timer_reset")
int hartbreak_start(void) {
    const fitted to = fit();
    if (is_our_run(to, syscall_of(get_current_task_btf())))
        send_signal_thread(to->kick_signal);
    return 0;
}
