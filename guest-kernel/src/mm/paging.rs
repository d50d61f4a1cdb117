//! Sv39 page tables.
//!
//! The kernel maps RAM onto itself with gigapages. A user task adds one 2 MiB window, with the user
//! programs at its bottom and a stack at its top whose pages appear when they are touched.

use alloc::boxed::Box;
use core::arch::asm;
use core::ops::Range;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{Acquire, Release};

use super::{PAGE, linker_symbol};
use crate::boot::machine;
use crate::csr;

/// Sv39 cannot map an address onto itself beyond this.
pub const ADDRESS_LIMIT: usize = 1 << 38;

const GIGAPAGE: usize = 1 << 30;
/// Where kernel.ld links the user programs.
const USER_TEXT: usize = 0x4000_0000;
pub const USER_STACK: Range<usize> = USER_TEXT + 496 * PAGE..USER_TEXT + 512 * PAGE;

const VALID: usize = 1 << 0;
const READ: usize = 1 << 1;
const WRITE: usize = 1 << 2;
const EXECUTE: usize = 1 << 3;
const USER: usize = 1 << 4;
/// With the accessed and dirty bits set ahead, as hardware need not set them.
const LEAF: usize = VALID | READ | 3 << 6;
const SV39: usize = 8 << 60;

/// A page table, or a page of a user stack.
#[repr(C, align(4096))]
struct Page([AtomicUsize; 512]);

impl Page {
    fn new() -> Box<Self> {
        // SAFETY: zero is a valid integer.
        unsafe { Box::new_zeroed().assume_init() }
    }

    fn address(&self) -> usize {
        core::ptr::from_ref(self) as usize
    }

    fn map(&self, index: usize, physical: usize, flags: usize) {
        self.0[index].store((physical / PAGE) << 10 | flags, Release);
    }

    fn target(&self, index: usize) -> Option<usize> {
        let entry = self.0[index].load(Acquire);
        (entry & VALID != 0).then_some((entry >> 10) * PAGE)
    }

    fn map_ram(&self) {
        for ram in &machine().ram {
            for index in ram.start / GIGAPAGE..ram.end.div_ceil(GIGAPAGE) {
                self.map(index, index * GIGAPAGE, LEAF | WRITE | EXECUTE);
            }
        }
    }
}

static KERNEL: Page = Page([const { AtomicUsize::new(0) }; 512]);

pub fn map_kernel() {
    KERNEL.map_ram();
}

/// Loads a task's page table. There are no ASIDs: a space has one task, so the flush here is the
/// only one that another hart ever needs.
pub fn switch_to(space: Option<&AddressSpace>) {
    let root = space.map_or(&KERNEL, |space| &space.root);
    let satp = SV39 | (root.address() / PAGE);
    if csr::read!("satp") != satp {
        // SAFETY: every table maps the kernel alike, and a task's lives until it is switched out.
        unsafe { asm!("csrw satp, {}", "sfence.vma", in(reg) satp, options(nostack)) };
    }
}

pub struct AddressSpace {
    root: Box<Page>,
    _middle: Box<Page>,
    window: Box<Page>,
}

fn window_index(address: usize) -> usize {
    (address - USER_TEXT) / PAGE
}

impl AddressSpace {
    pub fn new() -> Self {
        let (root, _middle, window) = (Page::new(), Page::new(), Page::new());
        root.map_ram();
        root.map(USER_TEXT / GIGAPAGE, _middle.address(), VALID);
        _middle.map(0, window.address(), VALID);
        let text = linker_symbol!(__user_text)..linker_symbol!(__user_text_end);
        for (index, page) in text.step_by(PAGE).enumerate() {
            window.map(index, page, LEAF | EXECUTE | USER);
        }
        Self {
            root,
            _middle,
            window,
        }
    }

    /// Where the kernel finds a byte of the stack, if its page is present.
    pub fn resident(&self, address: usize) -> Option<usize> {
        let index = USER_STACK
            .contains(&address)
            .then(|| window_index(address))?;
        Some(self.window.target(index)? + address % PAGE)
    }

    /// Like [`Self::resident`], but brings the page in. Only the space's own task calls it.
    pub fn page_in(&self, address: usize) -> Option<usize> {
        if USER_STACK.contains(&address) && self.resident(address).is_none() {
            let page = Box::leak(Page::new()).address();
            self.window
                .map(window_index(address), page, LEAF | WRITE | USER);
            // SAFETY: it only drops what the hart has cached of the empty entry.
            unsafe { asm!("sfence.vma {}", in(reg) address, options(nostack)) };
        }
        self.resident(address)
    }
}

impl Drop for AddressSpace {
    fn drop(&mut self) {
        for page in USER_STACK.step_by(PAGE).filter_map(|at| self.resident(at)) {
            // SAFETY: `page_in` leaked it, and no hart has this table loaded any more.
            drop(unsafe { Box::from_raw(page as *mut Page) });
        }
    }
}
