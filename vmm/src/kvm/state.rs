//! The whole of a vCPU's registers and of the interrupt controller's, out of KVM and back in.

use std::collections::BTreeMap;

use kvm_bindings::{KVM_MP_STATE_RUNNABLE, KVM_MP_STATE_STOPPED, kvm_mp_state};
use serde::{Deserialize, Serialize};
use vsbi::abi::low_word;

use super::abi::*;
use super::{Aia, Context, Error, KvmVcpu, RegId, ioctls};
use crate::arch::layout::IRQ_SOURCES;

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

impl KvmVcpu {
    /// Every register that [is state](RegId::is_state), by its ID.
    pub fn save(&self) -> Result<BTreeMap<u64, Vec<u64>>, Error> {
        let ids = ioctls::register_list(&self.fd).context("list a hart's registers")?;
        let ids: Vec<_> = ids.into_iter().map(RegId).collect();
        // F's registers are another view of D's.
        let has_d = ids.iter().any(|id| id.group() == KVM_REG_RISCV_FP_D);
        let is_wanted = |id: &RegId| id.is_state() && !(has_d && id.group() == KVM_REG_RISCV_FP_F);
        let read = |id: RegId| {
            let mut words = vec![0; id.bytes().div_ceil(8)];
            ioctls::move_register(&self.fd, id, &mut words, false).context("read a register")?;
            Ok((id.0, words))
        };
        ids.into_iter().filter(is_wanted).map(read).collect()
    }

    /// Stops or starts the hart, with no reset.
    pub fn set_stopped(&self, stopped: bool) -> Result<(), Error> {
        let mp_state = match stopped {
            true => KVM_MP_STATE_STOPPED,
            false => KVM_MP_STATE_RUNNABLE,
        };
        let set = self.fd.set_mp_state(kvm_mp_state { mp_state });
        set.context("stop or start a hart")
    }
}

/// The registers of an APLIC and its IMSICs, named as in the AIA specification.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct AiaState {
    pub domaincfg: u32,
    pub sourcecfg: [u32; IRQ_SOURCES as usize],
    pub target: [u32; IRQ_SOURCES as usize],
    pub setie: u32,
    pub setip: u32,
    /// For each hart: `eidelivery`, `eithreshold`, and then `eie` and `eip` of each 64 identities.
    pub imsics: Vec<Vec<[u64; 2]>>,
}

impl AiaState {
    /// The hart that an enabled source interrupts.
    pub fn target_of(&self, irq: u32) -> Option<usize> {
        const HART_INDEX_SHIFT: u32 = 18;
        let hart = self.target[irq as usize - 1] >> HART_INDEX_SHIFT;
        (self.setie >> irq & 1 != 0).then_some(hart as usize)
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
