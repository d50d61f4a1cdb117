//! The encodings are GNU as's.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use vm_memory::{GuestAddress, GuestMemoryMmap};

use super::*;

const PC: u64 = 0x8020_0000;
const A5: u64 = 0x8765_4320;

const LR: u32 = 0x1405_a52f;
/// `bne a0, a2, .+0x40`
const LEAVE: u32 = 0x04c5_1063;
const SC: u32 = 0x1ae5_a6af;
/// `c.bnez a3, .-12`
const RETRY: u32 = 0xfaf5;
/// `addi a0, a1, -1`
const ADDI: u32 = 0xfff5_8513;
const NOP: u32 = 0x0001;

fn with_code<T>(code: &[u32], test: impl FnOnce(AddressSpace) -> T) -> T {
    let ram = GuestMemoryMmap::from_ranges(&[(GuestAddress(PC), 4096)]).unwrap();
    let space = AddressSpace::new(&ram, 0);
    let bytes = |&bits: &u32| {
        bits.to_le_bytes()
            .into_iter()
            .take(if is_long(bits) { 4 } else { 2 })
    };
    space
        .write(PC, &Vec::from_iter(code.iter().flat_map(bytes)))
        .unwrap();
    test(space)
}

/// Where a step from `offset` may end, as offsets.
fn ends(code: &[u32], offset: u64) -> Vec<i64> {
    let mut x = [0; 32];
    x[15] = A5;
    let ends = with_code(code, |space| successors(space, PC + offset, &x));
    Vec::from_iter(
        ends.into_iter()
            .map(|end| end.wrapping_sub(PC).cast_signed()),
    )
}

#[test]
fn every_kind_of_jump_leads_where_the_assembler_meant() {
    let a5 = (A5 - PC).cast_signed();
    for (encoding, expected) in [
        (0x80b5_0063, vec![4, -4096]),
        (0x7eb5_7fe3, vec![4, 4094]),
        (0x8000_00ef, vec![-1_048_576]),
        (0x7fff_f0ef, vec![1_048_574]),
        (0xffd7_82e7, vec![a5 - 4]),
        (0xb001, vec![-2048]),
        (0xd101, vec![2, -256]),
        (0xed7d, vec![2, 254]),
        (0x8782, vec![a5]),
        (0x9782, vec![a5]),
        (ADDI, vec![4]),
        (NOP, vec![2]),
    ] {
        assert_eq!(ends(&[encoding], 0), expected, "{encoding:#x}");
    }
}

#[test]
fn a_step_from_anywhere_in_an_atomic_loop_leaves_it() {
    let code = [NOP, LR, LEAVE, SC, RETRY, NOP];
    for offset in [2, 6, 10] {
        assert_eq!(ends(&code, offset), [6 + 0x40, 16]);
    }
    assert_eq!(ends(&code, 0), [2]);
    assert_eq!(ends(&code, 14), [16, 2]);
    assert_eq!(ends(&[LR, NOP, SC, NOP], 0), [10], "one with no retry");
    assert_eq!(
        ends(&[NOP, SC, NOP], 0),
        [2],
        "an SC that drops a reservation"
    );
    assert_eq!(ends(&[LR, NOP], 0), [4]);
}

#[test]
fn a_csr_access_names_its_csr_and_source() {
    assert_eq!(Instruction(0x1807_9573).csr(), Some((0x180, 15)));
    assert_eq!(Instruction(0x1041_6073).csr(), Some((0x104, 2)));
    assert_eq!(Instruction::SRET.csr(), None);
}

#[test]
fn no_short_encoding_upsets_the_decoder() {
    let flows = (0..=0xffff_u32).filter(|&bits| !is_long(bits));
    let branches = flows.filter(|&bits| matches!(Instruction(bits).flow(), Flow::Branch(_)));
    assert_eq!(branches.count(), 2 << 11);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    /// Whatever a guest puts in its code, only the three major opcodes for it change the flow.
    #[test]
    fn no_long_encoding_upsets_the_decoder(rest: u32) {
        for fields in 0..256 {
            let bits = rest & !0x707f | (fields >> 5) << 12 | (fields & 31) << 2 | 3;
            let jumps = matches!(
                Instruction(bits).flow(),
                Flow::Branch(_) | Flow::Jump(_) | Flow::Indirect { .. }
            );
            prop_assert!(!jumps || matches!(bits & 0x7f, 0x63 | 0x67 | 0x6f), "{bits:#x}");
        }
    }

    #[test]
    fn looking_back_finds_the_same_starts_as_walking(code in prop::collection::vec(any::<u32>(), 1..40)) {
        with_code(&code, |space| {
            for (address, instruction) in walk(space, PC).take(code.len()) {
                assert!(starts_at(&space, address, address - PC));
                for inside in address + 1..address + instruction.bytes() {
                    assert!(!starts_at(&space, inside, inside - PC));
                }
            }
        });
    }
}
