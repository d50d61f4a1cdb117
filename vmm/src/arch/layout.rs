//! The guest's physical memory map and interrupt numbers.
//!
//! They follow QEMU's `virt` machine, so that existing bare-metal guests run as they are.

/// The size of a page, and of every small device's register window.
pub const PAGE_SIZE: u64 = 0x1000;

/// SiFive's test finisher, which powers off and reboots.
pub const FINISHER_BASE: u64 = 0x0010_0000;
/// The goldfish real-time clock.
pub const RTC_BASE: u64 = 0x0010_1000;
/// A page outside RAM that no device and no device tree node uses.
pub const MARKER_PAGE: u64 = 0x0010_2000;
pub const VMGENID_BASE: u64 = 0x0010_3000;
pub const VMGENID_SIZE: u64 = 16;
/// Our PLIC, on hosts where KVM offers no AIA.
pub const PLIC_BASE: u64 = 0x0c00_0000;
/// Room for two contexts on each of KVM's 1,024 harts.
pub const PLIC_SIZE: u64 = 0x00a0_0000;
pub const APLIC_BASE: u64 = 0x0d00_0000;
/// `KVM_DEV_RISCV_APLIC_SIZE`.
pub const APLIC_SIZE: u64 = 0x4000;
/// The 16550.
pub const UART_BASE: u64 = 0x1000_0000;
/// The first virtio-mmio slot. Each slot takes a page.
pub const VIRTIO_BASE: u64 = 0x1000_1000;
/// As many slots as there are interrupt sources left for them.
pub const VIRTIO_SLOTS: u32 = 28;
/// KVM's IMSICs: one page for each hart, in hart order.
pub const IMSIC_BASE: u64 = 0x2800_0000;
/// RAM is one region that starts here.
pub const RAM_BASE: u64 = 0x8000_0000;
/// Where a kernel that does not name its own address is loaded.
pub const KERNEL_BASE: u64 = 0x8020_0000;

/// Wired interrupts are numbered from 1 to this.
pub const IRQ_SOURCES: u32 = 31;
/// Tells of a new generation ID.
pub const VMGENID_IRQ: u32 = 9;
pub const UART_IRQ: u32 = 10;
/// The clock's alarm.
pub const RTC_IRQ: u32 = 11;

/// The error sources that report memory errors take the last page of RAM.
pub const fn ras_base(ram_end: u64) -> u64 {
    ram_end - PAGE_SIZE
}

/// The threshold of a hart's supervisor context in our PLIC.
pub const fn plic_threshold(hart: usize) -> u64 {
    PLIC_BASE + 0x20_0000 + (2 * hart as u64 + 1) * PAGE_SIZE
}

/// The registers of a virtio-mmio slot.
pub const fn virtio_base(slot: u32) -> u64 {
    VIRTIO_BASE + slot as u64 * PAGE_SIZE
}

/// The interrupt of a virtio-mmio slot: QEMU's eight first, then those after the clock's.
pub const fn virtio_irq(slot: u32) -> u32 {
    if slot < 8 { slot + 1 } else { slot + 4 }
}

const _: () = assert!(virtio_irq(8) == RTC_IRQ + 1 && virtio_irq(VIRTIO_SLOTS - 1) == IRQ_SOURCES);
