//! The whole of a vCPU's registers and of the interrupt controller's, out of KVM and back in.

use std::collections::BTreeMap;

use kvm_bindings::*;
use vsbi::abi::low_word;

use super::{Aia, Doing, Error, RegId, Vcpu, ioctls};
use crate::snapshot::AiaState;

/// Offsets in the APLIC. The last two are those of source 1.
const DOMAINCFG: u64 = 0;
const SETIP: u64 = 0x1c00;
const SETIE: u64 = 0x1e00;
const SOURCECFG: u64 = 4;
const TARGET: u64 = 0x3004;

/// Selectors in an IMSIC. On RV64, only every second `eie` and `eip` exists.
const EIDELIVERY: u64 = 0x70;
const EITHRESHOLD: u64 = 0x72;
const EIP: u64 = 0x80;
const EIE: u64 = 0xc0;

impl RegId {
    fn group(self) -> u32 {
        u32::try_from(self.0 & u64::from(KVM_REG_RISCV_TYPE_MASK)).unwrap_or(0)
    }

    fn bytes(self) -> usize {
        1 << ((self.0 & KVM_REG_SIZE_MASK) >> KVM_REG_SIZE_SHIFT)
    }

    /// Whether it holds what the guest has done or seen, and takes the value back. Extensions
    /// follow from the options, and the timer and `sip` cannot be put back by writing them.
    pub fn is_state(self) -> bool {
        match self.group() {
            KVM_REG_RISCV_CONFIG => Self::MACHINE_IDS.contains(&self),
            KVM_REG_RISCV_CSR => self != Self::SIP,
            KVM_REG_RISCV_CORE | KVM_REG_RISCV_FP_F | KVM_REG_RISCV_FP_D => true,
            KVM_REG_RISCV_VECTOR | KVM_REG_RISCV_SBI_STATE => true,
            _ => false,
        }
    }

    /// Whether KVM takes it only before the vCPU's first run.
    pub fn is_fixed_by_running(self) -> bool {
        self.group() == KVM_REG_RISCV_CONFIG
    }

    /// What a message calls it.
    pub fn describe(self) -> String {
        match self.group() {
            KVM_REG_RISCV_VECTOR => "vector registers, which may have another length".into(),
            _ => format!("register {:#x}", self.0),
        }
    }
}

impl Vcpu {
    /// Every register that [is state](RegId::is_state), by its ID.
    pub fn save(&self) -> Result<BTreeMap<u64, Vec<u64>>, Error> {
        let ids = ioctls::register_list(&self.fd).doing("list a hart's registers")?;
        let ids: Vec<_> = ids.into_iter().map(RegId).collect();
        // F's registers are another view of D's.
        let has_d = ids.iter().any(|id| id.group() == KVM_REG_RISCV_FP_D);
        let is_wanted = |id: &RegId| id.is_state() && !(has_d && id.group() == KVM_REG_RISCV_FP_F);
        let read = |id: RegId| {
            let mut words = vec![[0; 8]; id.bytes().div_ceil(8)];
            let read = self.fd.get_one_reg(id.0, words.as_flattened_mut());
            read.doing("read a register")?;
            Ok((id.0, words.into_iter().map(u64::from_le_bytes).collect()))
        };
        ids.into_iter().filter(is_wanted).map(read).collect()
    }

    /// Writes a register of any width. Too few words are an error.
    pub fn set_words(&self, id: RegId, words: &[u64]) -> Result<(), Error> {
        let bytes: Vec<_> = words.iter().map(|word| word.to_le_bytes()).collect();
        self.note_write(id);
        let written = self.fd.set_one_reg(id.0, bytes.as_flattened());
        written.map(drop).doing("write a register")
    }

    /// Stops or starts the hart, with no reset.
    pub fn set_stopped(&self, stopped: bool) -> Result<(), Error> {
        let mp_state = match stopped {
            true => KVM_MP_STATE_STOPPED,
            false => KVM_MP_STATE_RUNNABLE,
        };
        let set = self.fd.set_mp_state(kvm_mp_state { mp_state });
        set.doing("stop or start a hart")
    }
}

/// The selectors of a pair in [`AiaState::imsics`], for a hart.
fn imsic_pairs(hart: u64) -> impl Iterator<Item = [u64; 2]> {
    let bits = (0..32).map(|word| [EIE + 2 * word, EIP + 2 * word]);
    let pairs = [[EIDELIVERY, EITHRESHOLD]].into_iter().chain(bits);
    pairs.map(move |pair| pair.map(|select| hart << KVM_DEV_RISCV_AIA_IMSIC_ISEL_BITS | select))
}

impl Aia {
    /// No hart may be running.
    pub fn save(&self, harts: usize) -> Result<AiaState, Error> {
        let aplic = |offset| self.get(KVM_DEV_RISCV_AIA_GRP_APLIC, offset).map(low_word);
        let imsic = |select| self.get(KVM_DEV_RISCV_AIA_GRP_IMSIC, select);
        let mut state = AiaState {
            domaincfg: aplic(DOMAINCFG)?,
            setie: aplic(SETIE)?,
            setip: aplic(SETIP)?,
            ..AiaState::default()
        };
        for (base, array) in [
            (SOURCECFG, &mut state.sourcecfg),
            (TARGET, &mut state.target),
        ] {
            for (offset, value) in (base..).step_by(4).zip(array) {
                *value = aplic(offset)?;
            }
        }
        let count = 1 + (self.identities()? as usize + 1).div_ceil(64);
        for hart in 0..harts as u64 {
            let pairs = imsic_pairs(hart).take(count);
            let pairs = pairs.map(|[first, second]| Ok([imsic(first)?, imsic(second)?]));
            state.imsics.push(pairs.collect::<Result<_, Error>>()?);
        }
        Ok(state)
    }

    /// For a new controller, whose registers are zero. A level-triggered source becomes pending
    /// again when its device raises the line.
    pub fn restore(&self, state: &AiaState) -> Result<(), Error> {
        for (hart, pairs) in (0..).zip(&state.imsics) {
            let selectors = imsic_pairs(hart).flatten();
            for (select, value) in selectors.zip(pairs.as_flattened()) {
                if *value != 0 {
                    self.set(KVM_DEV_RISCV_AIA_GRP_IMSIC, select, *value)?;
                }
            }
        }
        let sources = (SOURCECFG..).step_by(4).zip(state.sourcecfg);
        let targets = (TARGET..).step_by(4).zip(state.target);
        let last = [
            (SETIE, state.setie),
            (SETIP, state.setip),
            (DOMAINCFG, state.domaincfg),
        ];
        (sources.chain(targets).chain(last))
            .filter(|&(_, value)| value != 0)
            .try_for_each(|(offset, value)| {
                self.set(KVM_DEV_RISCV_AIA_GRP_APLIC, offset, value.into())
            })
    }
}
