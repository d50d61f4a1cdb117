//! Following a guest's frame pointers from outside.
//!
//! The psABI keeps a function's return address and its caller's frame pointer just below its own
//! frame pointer. Stack and page tables may hold anything; that can only end a walk.

use serde::{Deserialize, Serialize};
use vsbi::platform::sstatus::{SIE, SPIE, SPP};

use crate::arch::layout::PAGE_SIZE;
use crate::arch::paging::AddressSpace;

/// The most frames in a stack.
pub const MAX_DEPTH: usize = 128;
/// A frame pointer's caller has its own within this many bytes.
const MAX_FRAME: u64 = 16 << 10;

/// Linux's `struct pt_regs` on RV64.
mod pt_regs {
    pub const EPC: u64 = 0;
    pub const RA: u64 = 8;
    pub const SP: u64 = 2 * 8;
    pub const S0: u64 = 8 * 8;
    pub const STATUS: u64 = 32 * 8;
    /// Its size, with room to grow.
    pub const SIZES: std::ops::RangeInclusive<u64> = 36 * 8..=64 * 8;
}

/// In `sstatus`.
const UXL: u64 = 3 << 32;

/// Code that was stopped at some instruction, by us or by a trap, and its callers.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub struct Context {
    pub pc: u64,
    /// The `ra` register. It names the caller if the function at `pc` has no frame at that point,
    /// which only its symbol can tell.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ra: Option<u64>,
    /// Return addresses, innermost first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub returns: Vec<u64>,
}

impl Context {
    /// One with no callers.
    pub fn only(pc: u64) -> Self {
        Self {
            pc,
            ..Self::default()
        }
    }
}

/// Whether an address is in the upper half. Below a kernel that runs there are user programs, which
/// are not worth unwinding: the kernel's symbols do not name their functions.
pub fn is_high(address: u64) -> bool {
    address >> 63 != 0
}

/// The running context, and then each that a trap has interrupted.
pub type Stack = Vec<Context>;

/// A stack as a profile carries it, at a fraction of the cost of JSON objects: `pc`, `ra` and the
/// return addresses in hexadecimal with spaces between them, and `;` between contexts.
pub fn to_text(stack: &[Context]) -> String {
    let mut text = String::with_capacity(256);
    for Context { pc, ra, returns } in stack {
        for address in [pc].into_iter().chain(ra).chain(returns) {
            let digits = (0..=address.checked_ilog2().unwrap_or(0) / 4).rev();
            text.extend(digits.map(|at| {
                char::from(b"0123456789abcdef"[((address >> (4 * at)) & 15) as usize] & 0x7f)
            }));
            text.push(' ');
        }
        text.pop();
        text.push(';');
    }
    text.pop();
    text
}

pub fn from_text(text: &str) -> Stack {
    let context = |text: &str| {
        let mut addresses = text
            .split(' ')
            .map_while(|word| u64::from_str_radix(word, 16).ok());
        Context {
            pc: addresses.next().unwrap_or(0),
            ra: addresses.next(),
            returns: addresses.collect(),
        }
    };
    text.split(';').map(context).collect()
}

pub fn unwind(space: AddressSpace, pc: u64, ra: u64, fp: u64) -> Stack {
    let mut walk = Walk {
        space,
        page: None,
        seen: Vec::with_capacity(32),
    };
    let (mut stack, mut next) = (Vec::new(), Some([pc, ra, fp]));
    while let Some([pc, ra, fp]) = next {
        if stack.last().is_some_and(|trap: &Context| is_high(trap.pc)) && !is_high(pc) {
            stack.push(Context::only(pc));
            break;
        }
        let mut returns = Vec::with_capacity(16);
        next = walk.callers(ra, fp, &mut returns);
        stack.push(Context {
            pc,
            ra: Some(ra),
            returns,
        });
    }
    stack
}

struct Walk<'a> {
    space: AddressSpace<'a>,
    /// The last page read, as neighbouring frames share one: its virtual and physical address.
    page: Option<(u64, u64)>,
    /// The frame pointers so far. They need not rise, as a kernel switches stacks.
    seen: Vec<u64>,
}

impl Walk<'_> {
    /// Collects one context's return addresses. If they end in a trap, returns the `pc`, `ra` and
    /// frame pointer that it interrupted.
    fn callers(&mut self, ra: u64, mut fp: u64, returns: &mut Vec<u64>) -> Option<[u64; 3]> {
        while self.seen.len() < MAX_DEPTH && !self.seen.contains(&fp) {
            self.seen.push(fp);
            let upper = self.word(fp.wrapping_sub(8))?;
            // Before version 14, GCC has a leaf function save its caller's frame pointer alone.
            if returns.is_empty()
                && upper % 16 == 0
                && (1..MAX_FRAME).contains(&upper.wrapping_sub(fp))
            {
                returns.push(ra);
                fp = upper;
                continue;
            }
            let outer = self.word(fp.wrapping_sub(16)).filter(|_| upper != 0)?;
            returns.push(upper);
            if let Some(interrupted) = self.linux_trap(fp, outer) {
                return Some(interrupted);
            }
            fp = outer;
        }
        None
    }

    /// Linux's trap entry makes no frame record. It calls the handler with `pt_regs` on top of the
    /// stack and the interrupted `sp` in the frame pointer, and that is how we know it.
    fn linux_trap(&mut self, regs: u64, outer: u64) -> Option<[u64; 3]> {
        let mut field = |offset| self.word(regs.wrapping_add(offset));
        field(pt_regs::SP).filter(|&sp| sp == outer)?;
        let status = field(pt_regs::STATUS)?;
        let genuine = match status & (SPP | SIE) {
            SPP => pt_regs::SIZES.contains(&outer.wrapping_sub(regs)),
            0 => status & SPIE != 0 && status & UXL != 0 && is_high(regs) && !is_high(outer),
            _ => false,
        };
        genuine.then_some([
            field(pt_regs::EPC)?,
            field(pt_regs::RA)?,
            field(pt_regs::S0)?,
        ])
    }

    #[inline]
    fn word(&mut self, address: u64) -> Option<u64> {
        let offset = address % PAGE_SIZE;
        let page = address - offset;
        let physical = match self.page {
            Some((last, physical)) if last == page => physical,
            _ => self.page.insert((page, self.space.translate(page).ok()?)).1,
        };
        self.space.physical_word(physical + offset)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

    use super::*;

    const S: u64 = 0x8000_0000;

    /// Unwinds from pc 1 and ra 2, over a stack that holds these words at these offsets.
    fn walk(fp: u64, words: &[(u64, u64)]) -> Vec<(u64, Vec<u64>)> {
        let ram = GuestMemoryMmap::from_ranges(&[(GuestAddress(S), 0x4000)]).unwrap();
        for &(offset, word) in words {
            ram.write_obj(word, GuestAddress(S + offset)).unwrap();
        }
        let stack = unwind(AddressSpace::new(&ram, 0), 1, 2, fp);
        stack.into_iter().map(|at| (at.pc, at.returns)).collect()
    }

    fn record(fp: u64, ra: u64, outer: u64) -> [(u64, u64); 2] {
        [(fp - 8, ra), (fp - 16, S + outer)]
    }

    #[test]
    fn a_chain_is_followed_to_a_lower_stack_but_not_round_a_circle() {
        let words = [
            record(0x2100, 10, 0x2200),
            record(0x2200, 11, 0x100),
            record(0x100, 12, 0x2200),
        ];
        assert_eq!(
            walk(S + 0x2100, words.as_flattened()),
            [(1, vec![10, 11, 12])]
        );
        for fp in [0, 8, S, S + 0x2101, u64::MAX] {
            assert_eq!(walk(fp, words.as_flattened()), [(1, vec![])]);
        }
    }

    #[test]
    fn a_leaf_that_saves_no_return_address_has_it_in_ra() {
        let words = [&[(0xf8, S + 0x200)][..], &record(0x200, 10, 0x300)].concat();
        assert_eq!(walk(S + 0x100, &words), [(1, vec![2, 10])]);
    }

    #[test]
    fn a_linux_trap_frame_leads_into_the_interrupted_code() {
        let regs = [(0x100, 50), (0x110, S + 0x220), (0x140, S + 0x300)];
        let words = [
            &record(0x100, 10, 0x220)[..],
            &regs,
            &record(0x300, 11, 0x400),
        ]
        .concat();
        assert_eq!(walk(S + 0x100, &words), [(1, vec![10])]);
        let words = [&words[..], &[(0x200, SPP)]].concat();
        assert_eq!(walk(S + 0x100, &words), [(1, vec![10]), (50, vec![11])]);
    }

    #[test]
    fn a_stack_survives_as_text() {
        let text = "ffffffff80001234 0 10 f;1a";
        let stack = from_text(text);
        assert_eq!(
            (stack[0].ra, &stack[0].returns[..], stack[1].pc),
            (Some(0), &[16, 15][..], 26)
        );
        assert_eq!(to_text(&stack), text);
    }

    #[test]
    fn a_deep_stack_is_cut_off() {
        let words = Vec::from_iter((1..500).flat_map(|n| record(16 * n, n, 16 * (n + 1))));
        assert_eq!(walk(S + 16, &words)[0].1.len(), MAX_DEPTH);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_stack_ends(words in prop::collection::vec(
            prop_oneof![(0..64_u64).prop_map(|n| S + 16 * n), Just(SPP), any::<u64>()],
            128,
        )) {
            let words = Vec::from_iter((0..).step_by(8).zip(words));
            let frames: usize = walk(S + 64, &words).iter().map(|at| at.1.len()).sum();
            prop_assert!(frames <= MAX_DEPTH);
        }
    }
}
