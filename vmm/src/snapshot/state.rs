//! All of a VM but its RAM.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Error, SavedConfig};
use crate::arch::Platform;
use crate::devices::DevicesState;
use crate::kvm::AiaState;

/// KVM's limit.
const MAX_HARTS: usize = 1024;
/// Several times what any vCPU has.
const MAX_REGISTERS: usize = 1024;
/// The words of an IMSIC's bit arrays, for the 2,047 identities that it can have.
const MAX_IMSIC_WORDS: usize = 32;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct State {
    #[serde(rename = "shape")]
    pub config: SavedConfig,
    pub processor: Processor,
    /// The guest's `time`.
    pub time: u64,
    pub harts: Vec<HartState>,
    /// KVM's interrupt controller. Our PLIC is among the devices.
    pub aia: Option<AiaState>,
    pub devices: DevicesState,
    pub sse: vsbi::sse::Saved,
}

/// What the guest was told of its processor, and may rely on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Processor {
    pub isa: Vec<String>,
    pub mmu_type: String,
    pub timebase: u64,
    /// The block sizes of Zicbom, Zicboz and Zicbop.
    pub cache_blocks: [Option<u32>; 3],
    pub imsic_ids: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HartState {
    /// In the HSM's sense. A hart that was starting is saved as started.
    pub stopped: bool,
    /// By KVM's register ID, as little-endian words.
    pub registers: BTreeMap<u64, Vec<u64>>,
    /// When the timer is due; all ones for never.
    pub timer: u64,
    /// Whether a software interrupt is pending.
    pub ipi: bool,
    /// Whether it has asked for SSE by the standard ID, and got it through the bridge.
    pub used_bridge: bool,
    pub pmu: vsbi::pmu::Saved,
    /// All that KVM's own PMU holds while no counter is in use.
    #[serde(default)]
    pub kvm_pmu_snapshot_page: Option<u64>,
}

impl State {
    /// Checks the sizes, which those who take up the parts rely on.
    pub(super) fn check(&self) -> Result<(), Error> {
        let harts = self.config.cpus.get();
        Error::damaged_unless(
            harts <= MAX_HARTS && harts == self.harts.len(),
            "its number of harts is wrong",
        )?;
        let fits = |hart: &HartState| hart.registers.len() <= MAX_REGISTERS;
        Error::damaged_unless(self.harts.iter().all(fits), "a hart has too many registers")?;
        let fits = |aia: &AiaState| {
            let mut imsics = aia.imsics.iter();
            imsics.len() == harts && imsics.all(|pairs| pairs.len() <= 1 + MAX_IMSIC_WORDS)
        };
        Error::damaged_unless(
            self.aia.as_ref().is_none_or(fits)
                && self.aia.is_some() == self.processor.imsic_ids.is_some(),
            "its interrupt controller has the wrong size",
        )?;
        self.config.check()
    }
}

impl Processor {
    pub fn of(platform: &Platform) -> Self {
        Self {
            isa: platform.isa.iter().map(|&name| name.into()).collect(),
            mmu_type: platform.mmu_type.into(),
            timebase: platform.timebase,
            cache_blocks: [
                platform.cbom_block,
                platform.cboz_block,
                platform.cbop_block,
            ],
            imsic_ids: platform.imsic_ids,
        }
    }

    /// Checks that `host` has all of this. To have more does no harm.
    pub fn check_fit(&self, host: &Self) -> Result<(), Error> {
        let missing = self.isa.iter().filter(|name| !host.isa.contains(name));
        let missing: Vec<_> = missing.take(16).map(|name| format!("{name:.16}")).collect();
        let mut blocks = self.cache_blocks.into_iter().zip(host.cache_blocks);
        let problem = if !missing.is_empty() {
            format!("it lacks the guest's extensions {}", missing.join(", "))
        } else if self.timebase != host.timebase {
            let (saved, host) = (self.timebase, host.timebase);
            format!("its clock runs at {host} Hz, and the guest's at {saved} Hz")
        } else if self.mmu_type > host.mmu_type {
            let (saved, host) = (&self.mmu_type, &host.mmu_type);
            format!("its MMU is {host}, and the guest's {saved:.16}")
        } else if blocks.any(|(saved, host)| saved.is_some() && saved != host) {
            let [saved, host] =
                [self, host].map(|it| it.cache_blocks.map(|size| size.unwrap_or(0)));
            format!(
                "its cache blocks for Zicbom, Zicboz and Zicbop have {host:?} bytes, and the guest's {saved:?}"
            )
        } else if self.imsic_ids > host.imsic_ids {
            let [saved, host] = [self, host].map(|it| it.imsic_ids.unwrap_or(0));
            format!(
                "it has no AIA, or too small a one: {host} interrupt identities, and the guest's {saved}"
            )
        } else {
            return Ok(());
        };
        Err(Error::Unfit(problem))
    }
}
