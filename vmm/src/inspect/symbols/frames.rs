//! From a stack's raw addresses to the frames that a person would list.

use super::{Symbol, Symbols, TRAP_ENTRIES};
use crate::inspect::unwind::{Context, is_high};

#[derive(Clone, Copy, Debug)]
pub struct Frame<'a> {
    pub address: u64,
    pub symbol: Option<&'a Symbol>,
    /// The frame before it is a trap's, not a callee's.
    pub interrupted: bool,
}

impl Symbols {
    /// Innermost first.
    pub fn frames(&self, stack: &[Context]) -> Vec<Frame<'_>> {
        let mut frames: Vec<Frame> = Vec::new();
        for (depth, Context { pc, ra, returns }) in stack.iter().enumerate() {
            let frame = |address: u64, back, interrupted| Frame {
                address,
                symbol: self.at(address.wrapping_sub(back)),
                interrupted,
            };
            // A call can be the last instruction of its function, so look one byte back.
            let call = |address| frame(address, 1, false);
            let own = frame(*pc, 0, depth > 0);
            frames.push(own);
            // Once a function has its frame, `ra` repeats that frame's or points into the function.
            let link = ra.filter(|ra| returns.first() != Some(ra)).map(call);
            frames.extend(link.filter(|link| link.symbol.is_some() && link.symbol != own.symbol));

            let certain = frames.len();
            for &address in returns {
                let callee = frames.last().and_then(|frame| frame.symbol);
                // The built-in guest's trap entries make a frame record of the interrupted pc.
                let trapped = callee.is_some_and(|entry| TRAP_ENTRIES[..2].contains(&&*entry.name));
                frames.push(frame(address, (!trapped).into(), trapped));
            }
            // Where the chain leaves all known code for good, it has gone astray.
            let named = frames.iter().rposition(|frame| frame.symbol.is_some());
            if !self.is_empty() {
                frames.truncate(certain.max(named.map_or(0, |last| last + 1)));
            }
        }
        frames
    }

    /// What to call a frame's function. Unnamed code is lumped together, unless nothing has a name.
    pub fn function(&self, frame: &Frame) -> String {
        let kernel_is_high = self
            .naming
            .last()
            .map(|&last| is_high(self.all[last].start));
        match (frame.symbol, kernel_is_high) {
            (Some(symbol), _) => symbol.name.clone(),
            (None, None) => format!("{:#x}", frame.address),
            (None, Some(true)) if !is_high(frame.address) => "[user]".into(),
            (None, Some(_)) => "[unknown]".into(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.naming.is_empty()
    }
}
