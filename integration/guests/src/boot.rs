//! From the first instruction to `main`, and what the device tree says.

use core::arch::global_asm;
use core::ops::Range;
use core::panic::PanicInfo;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use fdt::Fdt;

use crate::{csr, hart, pmu, println, sbi, sse, time};

pub const MAX_HARTS: usize = 32;
const STACK_SIZE: usize = 32 << 10;

static DEVICE_TREE: AtomicU64 = AtomicU64::new(0);

/// Names the guest's `fn main()`.
#[macro_export]
macro_rules! main {
    ($main:path) => {
        #[unsafe(no_mangle)]
        fn guest_main() {
            $main()
        }
    };
}

unsafe extern "Rust" {
    safe fn guest_main();
}

unsafe extern "C" {
    /// Where a started hart begins. `a1` is the [`hart::Main`] to call.
    pub(crate) fn hart_entry();
}

global_asm!(
    r#"
    .section .stacks, "aw", @nobits
    .balign 4096
hart_stacks:
    .zero {harts} * {stack}

    .section .text.start, "ax"
    .globl _start, hart_entry
_start:
    la t0, bss_start
    la t1, bss_end
1:  sd zero, (t0)
    addi t0, t0, 8
    bltu t0, t1, 1b
    sd a1, {device_tree}, t0
    la a1, {first}
hart_entry:
    mv tp, a0
    la sp, hart_stacks
    addi t0, a0, 1
    slli t0, t0, {stack_shift}
    add sp, sp, t0
    la t0, 2f
    csrw stvec, t0
    csrw sie, zero
    li t0, {fs}
    csrs sstatus, t0
    jr a1

    .balign 4
2:  tail {trap}
    "#,
    harts = const MAX_HARTS,
    stack = const STACK_SIZE,
    stack_shift = const STACK_SIZE.ilog2(),
    fs = const csr::SSTATUS_FS,
    device_tree = sym DEVICE_TREE,
    first = sym first,
    trap = sym unexpected_trap,
);

extern "C" fn first() -> ! {
    // Firmware boots whichever hart wins its lottery.
    if hart::id() != 0 {
        hart::start_at(0, first);
        hart::stop();
    }
    let tree = device_tree();
    let cpu = tree.cpus().next().unwrap();
    let isa = cpu.property("riscv,isa").unwrap().as_str().unwrap();
    time::init(cpu.timebase_frequency() as u64, isa.contains("_sstc"));
    (1..harts()).for_each(hart::wait_stopped);
    sse::EXTENSION.store(sbi::choose("transport", vsbi::abi::sse::EID), Relaxed);
    pmu::EXTENSION.store(sbi::choose("pmu", vsbi::abi::pmu::EID), Relaxed);
    guest_main();
    sbi::power_off(false)
}

extern "C" fn unexpected_trap() -> ! {
    let (cause, pc, value) = (csr!(scause), csr!(sepc), csr!(stval));
    panic!("trap with cause {cause:#x} at {pc:#x}, value {value:#x}");
}

#[panic_handler]
fn panic(info: &PanicInfo) -> ! {
    println!("FAILED on hart {}: {info}", hart::id());
    sbi::power_off(true)
}

fn device_tree() -> Fdt<'static> {
    // SAFETY: the boot protocol passes the tree's address, and nothing here overwrites it.
    unsafe { Fdt::from_ptr(DEVICE_TREE.load(Relaxed) as *const u8) }.unwrap()
}

/// The value of `name=value` on the command line.
pub fn option(name: &str) -> Option<&'static str> {
    let tree = device_tree();
    let line = tree.find_node("/chosen")?.property("bootargs")?.as_str()?;
    line.split(' ')
        .find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
}

pub fn number(name: &str, default: u64) -> u64 {
    option(name).map_or(default, |text| text.parse().expect(name))
}

pub fn harts() -> u64 {
    device_tree().cpus().count() as u64
}

pub fn ram() -> Range<u64> {
    let region = device_tree().memory().regions().next().unwrap();
    let start = region.starting_address as u64;
    start..start + region.size.unwrap() as u64
}

/// A register's value as an array index.
pub fn index(value: u64) -> usize {
    usize::try_from(value).unwrap()
}
