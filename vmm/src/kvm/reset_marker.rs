//! A value that we leave in a register which a reset clears and the guest does not use. KVM resets
//! a hart as it starts it, and tells nobody.

use super::Error;
use super::extensions::set_sbi;
use super::registers::RegId;
use super::vcpu::KvmVcpu;
use crate::arch::layout::MARKER_PAGE;

#[derive(Clone, Copy, Debug)]
pub struct ResetMarker {
    register: RegId,
    after_reset: u64,
}

impl ResetMarker {
    /// The upper half of an AIA register, which KVM keeps although only RV32 has it.
    const UNUSED_CSR: Self = Self {
        register: RegId::IPRIO1H,
        after_reset: 0,
    };
    /// Where KVM reports steal time: at [`MARKER_PAGE`], which must be mapped.
    const STEAL_TIME: Self = Self {
        register: RegId::STEAL_TIME_PAGE,
        after_reset: u64::MAX,
    };

    /// Marks a vCPU that has not run yet.
    pub(super) fn place(vcpu: &KvmVcpu, has_aia: bool) -> Result<Self, Error> {
        // A guest that set a steal-time page of its own would overwrite the marker. From Linux 6.17
        // the register goes away with the extension, and we have to take that risk.
        if !has_aia
            && set_sbi(vcpu, "sta", false).is_ok()
            && vcpu.get(RegId::STEAL_TIME_PAGE).is_err()
        {
            set_sbi(vcpu, "sta", true)?;
        }
        let marker = if has_aia {
            Self::UNUSED_CSR
        } else {
            Self::STEAL_TIME
        };
        marker.renew(vcpu).map_err(|_| Error::TooOld)?;
        Ok(marker)
    }

    pub fn renew(self, vcpu: &KvmVcpu) -> Result<(), Error> {
        vcpu.set(self.register, MARKER_PAGE)
    }

    pub fn is_gone(self, vcpu: &KvmVcpu) -> Result<bool, Error> {
        Ok(vcpu.get(self.register)? == self.after_reset)
    }
}
