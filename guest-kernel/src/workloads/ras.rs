//! Takes memory errors, and shows that the heap never hands out their pages again.

use alloc::alloc::{Layout, alloc, dealloc};
use alloc::vec::Vec;
use core::time::Duration;

use super::simple::listen;
use super::{Options, Result, require_sse};
use crate::boot::machine;
use crate::console::println;
use crate::mm::PAGE;
use crate::{ras, sched};

pub fn run(_: &Options) -> Result {
    require_sse()?;
    let _events = listen(vsbi::abi::ras::EVENTS.into_iter(), ras::handle)?;
    let mut pages = Vec::with_capacity(machine().memory / PAGE);
    loop {
        let retired = ras::retired().count();
        try_every_page(&mut pages);
        let (free, last) = (pages.len(), pages.iter().max().unwrap_or(&0));
        println!("ras: {retired} retired, {free} pages can be allocated, the last at {last:#x}");
        while ras::retired().count() == retired {
            sched::sleep(Duration::from_millis(20));
        }
    }
}

/// Allocates pages until there are none, lists them, and gives them back.
fn try_every_page(pages: &mut Vec<usize>) {
    let layout = Layout::from_size_align(PAGE, PAGE).expect("a page's layout");
    pages.clear();
    // SAFETY: the layout has a size.
    pages.extend(
        core::iter::repeat_with(|| unsafe { alloc(layout) } as usize).take_while(|&page| page != 0),
    );
    // SAFETY: each was allocated just now, with that layout.
    pages
        .iter()
        .rev()
        .for_each(|&page| unsafe { dealloc(page as *mut u8, layout) });
}
