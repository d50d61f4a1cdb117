//! What a snapshot must know of KVM's own PMU, which shows no state. The bridge brings us the calls
//! that take and free its counters and set its snapshot page, after KVM has served them.

use vsbi::abi::pmu::{Function, stop};
use vsbi::abi::{self, Error};
use vsbi::platform::Call;

use crate::kvm::{self, KvmVcpu, RegId};

#[derive(Debug, Default)]
pub struct KvmPmu {
    /// A bit for each counter that the guest has configured.
    pub in_use: u64,
    pub snapshot_page: Option<u64>,
}

impl KvmPmu {
    pub fn note_call(&mut self, call: Call, vcpu: &KvmVcpu) -> Result<(), kvm::Error> {
        let result = abi::decode([vcpu.get(RegId::A0)?, vcpu.get(RegId::A1)?]);
        let [a0, a1, a2, ..] = call.args;
        let shifted = |mask: u64, base: u64| if base < 64 { mask << base } else { 0 };
        match (Function::from_raw(call.function), result) {
            (Some(Function::ConfigMatching), Ok(counter)) => self.in_use |= shifted(1, counter),
            (Some(Function::Stop), Ok(_) | Err(Error::AlreadyStopped)) if a2 & stop::RESET != 0 => {
                self.in_use &= !shifted(a1, a0);
            }
            (Some(Function::SetSnapshot), Ok(_)) => {
                self.snapshot_page = (a0 != u64::MAX).then_some(a0);
            }
            _ => {}
        }
        Ok(())
    }
}
