//! A guest's instructions, as far as breakpoints need them: how long each is, and what may run next.

#[cfg(test)]
mod tests;

use raki::{AOpcode, BaseIOpcode as I, COpcode as C, OpcodeKind};

use crate::arch::paging::{AddressSpace, Unmapped};

/// A constrained LR/SC loop has at most this many instructions ("Eventual Success of
/// Store-Conditional Instructions" in the unprivileged specification).
const LONGEST_LOOP: usize = 16;

/// An encoding. The upper half of a compressed one is zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Instruction(pub u32);

/// Where an instruction leads, unless it traps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Flow {
    Next,
    LoadReserved,
    StoreConditional,
    /// To the next instruction or to this offset.
    Branch(i64),
    Jump(i64),
    Indirect {
        base: usize,
        offset: i64,
    },
}

impl Instruction {
    pub const ECALL: Self = Self(0x0000_0073);
    pub const SRET: Self = Self(0x1020_0073);
    pub const WFI: Self = Self(0x1050_0073);
    const EBREAK: Self = Self(0x0010_0073);
    pub const SHORT_EBREAK: u16 = 0x9002;

    pub fn fetch(space: &AddressSpace, address: u64) -> Result<Self, Unmapped> {
        let low = half(space, address)?;
        let high = match is_long(low) {
            true => half(space, address.wrapping_add(2))?,
            false => 0,
        };
        Ok(Self(u32::from(high) << 16 | u32::from(low)))
    }

    pub fn bytes(self) -> u64 {
        if is_long(self.0) { 4 } else { 2 }
    }

    pub fn is_ebreak(self) -> bool {
        self == Self::EBREAK || self.0 == u32::from(Self::SHORT_EBREAK)
    }

    /// The CSR that it accesses, and the register that it would write there.
    pub fn csr(self) -> Option<(u32, usize)> {
        let is_access = self.0 & 0x7f == Self::ECALL.0 && self.0 >> 12 & 3 != 0;
        is_access.then_some((self.0 >> 20, (self.0 >> 15 & 31) as usize))
    }

    /// The decoder knows only some extensions. None of the others changes the flow.
    fn flow(self) -> Flow {
        let Ok(decoded) = raki::Instruction::try_from(self.0 as usize) else {
            return Flow::Next;
        };
        let (base, offset) = (decoded.rs1.unwrap_or(0), decoded.imm.unwrap_or(0).into());
        match decoded.opc {
            OpcodeKind::BaseI(I::BEQ | I::BNE | I::BLT | I::BGE | I::BLTU | I::BGEU)
            | OpcodeKind::C(C::BEQZ | C::BNEZ) => Flow::Branch(offset),
            OpcodeKind::BaseI(I::JAL) | OpcodeKind::C(C::J) => Flow::Jump(offset),
            OpcodeKind::BaseI(I::JALR) | OpcodeKind::C(C::JR | C::JALR) => {
                Flow::Indirect { base, offset }
            }
            OpcodeKind::A(AOpcode::LR_W | AOpcode::LR_D) => Flow::LoadReserved,
            OpcodeKind::A(AOpcode::SC_W | AOpcode::SC_D) => Flow::StoreConditional,
            _ => Flow::Next,
        }
    }
}

fn half(space: &AddressSpace, address: u64) -> Result<u16, Unmapped> {
    let mut bytes = [0; 2];
    space.read(address, &mut bytes)?;
    Ok(u16::from_le_bytes(bytes))
}

fn is_long(bits: impl Into<u32>) -> bool {
    bits.into() & 3 == 3
}

/// The instructions from `start` on, for as long as they are mapped.
pub fn walk(space: AddressSpace, start: u64) -> impl Iterator<Item = (u64, Instruction)> {
    let mut next = start;
    std::iter::from_fn(move || {
        let (address, instruction) = (next, Instruction::fetch(&space, next).ok()?);
        next = address.wrapping_add(instruction.bytes());
        Some((address, instruction))
    })
}

/// Whether an instruction starts at `address`, given that one starts `known` bytes before it.
///
/// A halfword that cannot open a long instruction ends one, or is a short one. So an instruction
/// starts behind it, and from there halfwords that can open one come in pairs.
pub fn starts_at(space: &AddressSpace, address: u64, known: u64) -> bool {
    let before = (1..=known / 2).map(|halves| half(space, address.wrapping_sub(2 * halves)));
    let openers = before.take_while(|half| half.is_ok_and(is_long)).count();
    address.is_multiple_of(2) && openers.is_multiple_of(2)
}

/// The addresses at which a step from `pc` may end, other than by a trap or an `sret`.
///
/// A breakpoint between an LR and its SC would make the SC fail for ever, so a step that starts
/// anywhere in such a loop runs to its end.
pub fn successors(space: AddressSpace, pc: u64, x: &[u64; 32]) -> Vec<u64> {
    let Ok(instruction) = Instruction::fetch(&space, pc) else {
        return Vec::new();
    };
    let next = pc.wrapping_add(instruction.bytes());
    atomic_loop_exits(space, pc).unwrap_or_else(|| match instruction.flow() {
        Flow::Branch(offset) => vec![next, pc.wrapping_add_signed(offset)],
        Flow::Jump(offset) => vec![pc.wrapping_add_signed(offset)],
        Flow::Indirect { base, offset } => vec![x[base].wrapping_add_signed(offset) & !1],
        _ => vec![next],
    })
}

/// The ways out of the LR/SC sequence that `pc` lies in, if it lies in one.
fn atomic_loop_exits(space: AddressSpace, pc: u64) -> Option<Vec<u64>> {
    let opens = |address| {
        Instruction::fetch(&space, address).is_ok_and(|first| first.flow() == Flow::LoadReserved)
    };
    let mut ahead = walk(space, pc).take(LONGEST_LOOP);
    let (store, last) = ahead.find(|&(address, instruction)| match instruction.flow() {
        Flow::Next | Flow::Branch(_) => false,
        Flow::LoadReserved => address != pc,
        _ => true,
    })?;
    if last.flow() != Flow::StoreConditional {
        return None;
    }
    let after = store.checked_add(last.bytes())?;
    let retry = Instruction::fetch(&space, after).ok()?;
    let body = match retry.flow() {
        Flow::Branch(offset @ ..0) if opens(after.wrapping_add_signed(offset)) => {
            after.wrapping_add_signed(offset)..after.checked_add(retry.bytes())?
        }
        _ if opens(pc) => pc..after,
        _ => return None,
    };
    let inside = walk(space, body.start).take_while(|(address, _)| body.contains(address));
    let targets = inside.filter_map(|(address, instruction)| match instruction.flow() {
        Flow::Branch(offset) | Flow::Jump(offset) => Some(address.wrapping_add_signed(offset)),
        _ => None,
    });
    let exits = targets.filter(|target| !body.contains(target));
    body.contains(&pc)
        .then(|| exits.chain([body.end]).collect())
}
