//! The device tree, after the bindings in Linux's Documentation/devicetree.

use std::ops::Range;

use vm_fdt::{Error, FdtWriter};

use crate::arch::Platform;
use crate::arch::layout::{
    APLIC_BASE, APLIC_SIZE, FINISHER_BASE, IMSIC_BASE, IRQ_SOURCES, PAGE_SIZE, PLIC_BASE,
    PLIC_SIZE, RAM_BASE, RTC_BASE, RTC_IRQ, UART_BASE, UART_IRQ, VMGENID_BASE, VMGENID_IRQ,
    VMGENID_SIZE, virtio_base, virtio_irq,
};
use crate::devices::finisher;
use crate::sys::fill_random;

/// The phandle of the APLIC or the PLIC.
const WIRED: u32 = 1;
const IMSIC: u32 = 2;
const FINISHER: u32 = 3;
/// The phandle of hart 0's own interrupt controller. The other harts' follow.
const FIRST_HART: u32 = 4;
const SUPERVISOR_EXTERNAL: u32 = 9;
const EDGE_RISING: u32 = 1;
const LEVEL_HIGH: u32 = 4;
/// Free space at the end of the tree. U-Boot keeps its own data right behind a copy of
/// `totalsize` bytes. With `fdt_high` set to all ones, as for QEMU, it then edits that copy in place,
/// and takes `CONFIG_SYS_FDT_PAD` (12 KiB) and RISC-V's fix-ups (1,056 bytes) to be free.
const PADDING: usize = 16 << 10;

type Result<T = ()> = std::result::Result<T, Error>;

/// What `/chosen` hands to the kernel.
pub struct Chosen<'a> {
    pub cmdline: &'a std::ffi::CStr,
    pub initrd: Option<Range<u64>>,
}

/// No tree for this platform is larger. The initrd is placed before the tree that names it.
pub fn size_bound(platform: &Platform, cmdline: &str) -> u64 {
    let isa: usize = platform.isa.iter().map(|name| name.len() + 1).sum();
    (8192 + PADDING + cmdline.len() + platform.harts * (512 + 2 * isa)) as u64
}

pub fn build(platform: &Platform, ram: u64, chosen: &Chosen, virtio_slots: u32) -> Result<Vec<u8>> {
    let mut fdt = FdtWriter::new()?;
    node(&mut fdt, "", |fdt| {
        cells(fdt, 2, 2)?;
        fdt.property_string("compatible", "linux,dummy-virt")?;
        fdt.property_string("model", "Hartbreak")?;
        node(fdt, "chosen", |fdt| chosen.write(fdt))?;
        node(fdt, &format!("memory@{RAM_BASE:x}"), |fdt| {
            fdt.property_string("device_type", "memory")?;
            fdt.property_array_u64("reg", &[RAM_BASE, ram])
        })?;
        node(fdt, "reserved-memory", |fdt| {
            cells(fdt, 2, 2)?;
            fdt.property_null("ranges")?;
            let base = crate::arch::layout::ras_base(RAM_BASE + ram);
            node(fdt, &format!("error-sources@{base:x}"), |fdt| {
                crate::arch::ras::describe(fdt, base)
            })
        })?;
        node(fdt, "cpus", |fdt| cpus(fdt, platform))?;
        for (name, command) in [("poweroff", finisher::PASS), ("reboot", finisher::RESET)] {
            node(fdt, name, |fdt| {
                fdt.property_string("compatible", &format!("syscon-{name}"))?;
                fdt.property_u32("regmap", FINISHER)?;
                fdt.property_u32("offset", 0)?;
                fdt.property_u32("value", command.into())
            })?;
        }
        node(fdt, "soc", |fdt| soc(fdt, platform, virtio_slots))
    })?;
    fdt.finish().and_then(pad)
}

fn pad(mut dtb: Vec<u8>) -> Result<Vec<u8>> {
    dtb.resize(dtb.len() + PADDING, 0);
    let total_size = u32::try_from(dtb.len()).map_err(|_| Error::TotalSizeTooLarge)?;
    dtb[4..8].copy_from_slice(&total_size.to_be_bytes());
    Ok(dtb)
}

impl Chosen<'_> {
    fn write(&self, fdt: &mut FdtWriter) -> Result {
        fdt.property("bootargs", self.cmdline.to_bytes_with_nul())?;
        fdt.property_string("stdout-path", &format!("/soc/serial@{UART_BASE:x}"))?;
        if let Some(initrd) = &self.initrd {
            fdt.property_u64("linux,initrd-start", initrd.start)?;
            fdt.property_u64("linux,initrd-end", initrd.end)?;
        }
        // With a seed, Linux need not wait for the entropy driver, which is often a module.
        let mut seed = [0; 32];
        if fill_random(&mut seed) == seed.len() {
            fdt.property("rng-seed", &seed)?;
        }
        Ok(())
    }
}

fn cpus(fdt: &mut FdtWriter, platform: &Platform) -> Result {
    cells(fdt, 1, 0)?;
    match u32::try_from(platform.timebase) {
        Ok(timebase) => fdt.property_u32("timebase-frequency", timebase)?,
        Err(_) => fdt.property_u64("timebase-frequency", platform.timebase)?,
    }
    let (mut isa, mut extensions) = (String::from("rv64"), String::new());
    for name in &platform.isa {
        isa.extend([if name.len() > 1 { "_" } else { "" }, name]);
        extensions.extend([name, "\0"]);
    }
    let blocks = [
        ("riscv,cbom-block-size", platform.cbom_block),
        ("riscv,cboz-block-size", platform.cboz_block),
        ("riscv,cbop-block-size", platform.cbop_block),
    ];
    harts(platform).try_for_each(|hart| {
        node(fdt, &format!("cpu@{hart:x}"), |fdt| {
            fdt.property_string("device_type", "cpu")?;
            fdt.property_string("compatible", "riscv")?;
            fdt.property_u32("reg", hart)?;
            fdt.property_string("status", "okay")?;
            fdt.property_string("mmu-type", platform.mmu_type)?;
            fdt.property_string("riscv,isa", &isa)?;
            fdt.property_string("riscv,isa-base", "rv64i")?;
            fdt.property("riscv,isa-extensions", extensions.as_bytes())?;
            for (name, size) in blocks {
                size.map_or(Ok(()), |size| fdt.property_u32(name, size))?;
            }
            node(fdt, "interrupt-controller", |fdt| {
                fdt.property_string("compatible", "riscv,cpu-intc")?;
                controller(fdt, FIRST_HART + hart, 1)
            })
        })
    })
}

fn soc(fdt: &mut FdtWriter, platform: &Platform, virtio_slots: u32) -> Result {
    cells(fdt, 2, 2)?;
    fdt.property_string("compatible", "simple-bus")?;
    fdt.property_null("ranges")?;
    match platform.imsic_ids {
        Some(ids) => aia(fdt, platform, ids)?,
        None => plic(fdt, platform)?,
    }
    let interrupt = |fdt: &mut FdtWriter, irq, trigger| {
        fdt.property_u32("interrupt-parent", WIRED)?;
        match platform.imsic_ids {
            Some(_) => fdt.property_array_u32("interrupts", &[irq, trigger]),
            None => fdt.property_u32("interrupts", irq),
        }
    };
    device(fdt, "serial", "ns16550a", [UART_BASE, 0x100], |fdt| {
        fdt.property_u32("clock-frequency", 3_686_400)?;
        interrupt(fdt, UART_IRQ, LEVEL_HIGH)
    })?;
    let rtc = [RTC_BASE, PAGE_SIZE];
    device(fdt, "rtc", "google,goldfish-rtc", rtc, |fdt| {
        interrupt(fdt, RTC_IRQ, LEVEL_HIGH)
    })?;
    let compatible = "sifive,test1\0sifive,test0\0syscon";
    device(fdt, "test", compatible, [FINISHER_BASE, PAGE_SIZE], |fdt| {
        fdt.property_phandle(FINISHER)
    })?;
    let id = [VMGENID_BASE, VMGENID_SIZE];
    device(fdt, "rng", "microsoft,vmgenid", id, |fdt| {
        interrupt(fdt, VMGENID_IRQ, EDGE_RISING)
    })?;
    (0..virtio_slots).try_for_each(|slot| {
        let registers = [virtio_base(slot), PAGE_SIZE];
        device(fdt, "virtio", "virtio,mmio", registers, |fdt| {
            fdt.property_null("dma-coherent")?;
            interrupt(fdt, virtio_irq(slot), EDGE_RISING)
        })
    })
}

fn aia(fdt: &mut FdtWriter, platform: &Platform, ids: u32) -> Result {
    let files = [IMSIC_BASE, platform.harts as u64 * PAGE_SIZE];
    device(fdt, "interrupt-controller", "riscv,imsics", files, |fdt| {
        let targets = harts(platform).flat_map(|hart| [FIRST_HART + hart, SUPERVISOR_EXTERNAL]);
        fdt.property_array_u32("interrupts-extended", &targets.collect::<Vec<_>>())?;
        fdt.property_null("msi-controller")?;
        fdt.property_u32("#msi-cells", 0)?;
        fdt.property_u32("riscv,num-ids", ids)?;
        controller(fdt, IMSIC, 0)
    })?;
    let reg = [APLIC_BASE, APLIC_SIZE];
    device(fdt, "interrupt-controller", "riscv,aplic", reg, |fdt| {
        fdt.property_u32("msi-parent", IMSIC)?;
        fdt.property_u32("riscv,num-sources", IRQ_SOURCES)?;
        controller(fdt, WIRED, 2)
    })
}

fn plic(fdt: &mut FdtWriter, platform: &Platform) -> Result {
    let compatible = "sifive,plic-1.0.0\0riscv,plic0";
    let reg = [PLIC_BASE, PLIC_SIZE];
    device(fdt, "interrupt-controller", compatible, reg, |fdt| {
        // As on QEMU under OpenSBI, each hart's first context is machine mode's, marked absent.
        let contexts = harts(platform)
            .flat_map(|hart| [u32::MAX, SUPERVISOR_EXTERNAL].map(|irq| [FIRST_HART + hart, irq]));
        fdt.property_array_u32(
            "interrupts-extended",
            &contexts.flatten().collect::<Vec<_>>(),
        )?;
        fdt.property_u32("riscv,ndev", IRQ_SOURCES)?;
        controller(fdt, WIRED, 1)
    })
}

fn harts(platform: &Platform) -> impl Iterator<Item = u32> {
    (0..).take(platform.harts)
}

fn node(fdt: &mut FdtWriter, name: &str, body: impl FnOnce(&mut FdtWriter) -> Result) -> Result {
    let node = fdt.begin_node(name)?;
    body(fdt)?;
    fdt.end_node(node)
}

fn device(
    fdt: &mut FdtWriter,
    kind: &str,
    compatible: &str,
    reg: [u64; 2],
    body: impl FnOnce(&mut FdtWriter) -> Result,
) -> Result {
    node(fdt, &format!("{kind}@{:x}", reg[0]), |fdt| {
        fdt.property("compatible", &[compatible.as_bytes(), b"\0"].concat())?;
        fdt.property_array_u64("reg", &reg)?;
        body(fdt)
    })
}

fn cells(fdt: &mut FdtWriter, address: u32, size: u32) -> Result {
    fdt.property_u32("#address-cells", address)?;
    fdt.property_u32("#size-cells", size)
}

fn controller(fdt: &mut FdtWriter, phandle: u32, interrupt_cells: u32) -> Result {
    fdt.property_null("interrupt-controller")?;
    fdt.property_u32("#address-cells", 0)?;
    fdt.property_u32("#interrupt-cells", interrupt_cells)?;
    fdt.property_phandle(phandle)
}
