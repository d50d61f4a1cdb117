//! A hart's registers, as gdb numbers and names them.

use std::fmt::Write;
use std::num::NonZeroUsize;
use std::sync::LazyLock;

use gdbstub::arch::{self, Arch};

use crate::debug::vcpu::{CORE_NAMES, PRESERVED};
use crate::kvm::RegId;

pub enum Rv64 {}

impl Arch for Rv64 {
    type Usize = u64;
    type Registers = Core;
    type BreakpointKind = usize;
    type RegId = &'static Register;

    fn target_description_xml() -> Option<&'static str> {
        static XML: LazyLock<String> = LazyLock::new(describe);
        Some(&XML)
    }
}

#[derive(Debug)]
pub struct Register {
    name: String,
    feature: &'static str,
    /// gdb's name for its type.
    kind: &'static str,
    pub bytes: usize,
    /// `x0` has none.
    pub id: Option<RegId>,
}

/// The first 33 are those of [`Core`]. gdb asks for the others one by one, when it needs them.
static REGISTERS: LazyLock<Vec<Register>> = LazyLock::new(|| {
    let register = |feature, name: &str, id| {
        let (kind, bytes) = match (feature, name) {
            (_, "fcsr") => ("int", 4),
            ("fpu", _) => ("ieee_double", 8),
            (_, "pc" | "ra" | "sepc" | "stvec") => ("code_ptr", 8),
            (_, "sp" | "gp" | "tp") => ("data_ptr", 8),
            _ => ("int", 8),
        };
        let name = name.into();
        Register {
            name,
            feature,
            kind,
            bytes,
            id,
        }
    };
    let mut all = Vec::from_iter(
        (0..)
            .zip(CORE_NAMES)
            .map(|(index, name)| register("cpu", name, Some(RegId::core(index)))),
    );
    all.rotate_left(1);
    all.insert(0, register("cpu", "zero", None));
    all.extend(
        (0..32).map(|index| register("fpu", &format!("f{index}"), Some(RegId::float(index)))),
    );
    all.push(register("fpu", "fcsr", Some(RegId::FCSR)));
    let interrupts = [("sie", RegId::SIE), ("sip", RegId::SIP)];
    all.extend(PRESERVED.into_iter().chain(interrupts).map(|(name, id)| {
        register(
            if id == RegId::MODE { "virtual" } else { "csr" },
            name,
            Some(id),
        )
    }));
    all
});

/// With no OS ABI, gdb leaves stepping to us. As GNU/Linux it would set breakpoints of its own,
/// which know nothing of traps, `sret` or interrupts.
fn describe() -> String {
    let mut xml =
        "<target version=\"1.0\"><architecture>riscv:rv64</architecture><osabi>none</osabi>"
            .to_owned();
    for group in REGISTERS.chunk_by(|a, b| a.feature == b.feature) {
        let _ = write!(
            xml,
            "<feature name=\"org.gnu.gdb.riscv.{}\">",
            group[0].feature
        );
        for Register {
            name, kind, bytes, ..
        } in group
        {
            let _ = write!(
                xml,
                "<reg name=\"{name}\" bitsize=\"{}\" type=\"{kind}\"/>",
                8 * bytes
            );
        }
        xml += "</feature>";
    }
    xml + "</target>"
}

impl arch::RegId for &'static Register {
    fn from_raw_id(number: usize) -> Option<(Self, Option<NonZeroUsize>)> {
        let register = REGISTERS.get(number)?;
        Some((register, NonZeroUsize::new(register.bytes)))
    }
}

/// In KVM's order, with the pc in place of `x0`. For gdb it comes last.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Core(pub [u64; 32]);

impl arch::Registers for Core {
    type ProgramCounter = u64;

    fn pc(&self) -> u64 {
        self.0[0]
    }

    fn gdb_serialize(&self, write_byte: impl FnMut(Option<u8>)) {
        let values = [&[0], &self.0[1..], &self.0[..1]].concat();
        values
            .into_iter()
            .flat_map(u64::to_le_bytes)
            .map(Some)
            .for_each(write_byte);
    }

    fn gdb_deserialize(&mut self, bytes: &[u8]) -> Result<(), ()> {
        let words = bytes.as_chunks().0.get(1..33).ok_or(())?;
        self.0 = std::array::from_fn(|index| u64::from_le_bytes(words[index]));
        self.0.rotate_right(1);
        Ok(())
    }
}
