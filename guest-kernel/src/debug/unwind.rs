//! Walking frame pointers.

use core::arch::asm;

use crate::mm::peek;
use crate::trap::Frame;

/// Cuts off a chain that goes round in a circle.
const MAX_DEPTH: usize = 32;

/// Code addresses from the innermost outwards, through trap frames and on into user mode.
///
/// Interrupted code may hold anything in `s0`. That shortens or garbles the chain, and never faults.
pub struct CallChain {
    pc: Option<usize>,
    fp: usize,
    depth: usize,
}

impl CallChain {
    pub fn of(frame: &Frame) -> Self {
        Self::new(frame.pc, frame.fp)
    }

    #[inline(always)]
    pub fn here() -> Self {
        let (pc, fp);
        // SAFETY: it reads two registers.
        unsafe { asm!("auipc {}, 0", "mv {}, s0", out(reg) pc, out(reg) fp, options(nostack)) };
        Self::new(pc, fp)
    }

    fn new(pc: usize, fp: usize) -> Self {
        Self {
            pc: Some(pc),
            fp,
            depth: 0,
        }
    }
}

impl Iterator for CallChain {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        let pc = self.pc.take().filter(|&pc| pc != 0)?;
        self.depth += 1;
        // The psABI puts the return address and the caller's frame pointer just below `fp`.
        let record = [8, 16].map(|below| peek(self.fp.wrapping_sub(below)));
        if let [Some(return_address), Some(fp)] = record
            && self.depth < MAX_DEPTH
        {
            // One byte back lies in the call, even if that was its function's last instruction.
            (self.pc, self.fp) = (Some(return_address.saturating_sub(1)), fp);
        }
        Some(pc)
    }
}
