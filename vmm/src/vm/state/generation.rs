//! Telling a restored guest of its new generation ID before it can draw random bytes.
//!
//! The interrupt goes to one hart, and any other would go on with the old generator meanwhile. So
//! that hart resumes alone, until its handler has finished.

use std::time::Duration;

use crate::layout::VMGENID_IRQ;
use crate::log;
use crate::snapshot::State;
use crate::vm::Error;
use crate::vm::hart::{Hart, Reply};
use crate::vm::machine::Machine;

/// The hart may be hung with its interrupts off, or need a lock that another hart holds.
const TIMEOUT: Duration = Duration::from_secs(1);

impl Machine<'_> {
    /// Call it on a paused VM that has just been given `state`.
    pub(super) fn begin_generation(&mut self, state: &State) -> Result<(), Error> {
        let renewed = self.shared.devices.vmgenid().renew();
        if renewed.map_err(|error| Error::Host("draw a generation ID", error))? {
            self.resume_first = match &state.aia {
                Some(aia) => Vec::from_iter(aia.target_of(VMGENID_IRQ)),
                None => state.devices.plic_targets(VMGENID_IRQ),
            };
        }
        Ok(())
    }

    /// The devices must have resumed.
    pub(in crate::vm) fn resume_harts(&mut self) {
        let first = std::mem::take(&mut self.resume_first);
        let (first, rest): (Vec<_>, Vec<_>) =
            (0..self.hart_count()).partition(|hart| first.contains(hart));
        let resume = |harts: &[usize]| {
            let post = |&hart: &usize| self.shared.link(hart).post(Hart::resume);
            let replies = Vec::from_iter(harts.iter().map(post));
            replies.into_iter().for_each(Reply::wait);
        };
        resume(&first);
        if let ([hart, ..], [_, ..]) = (&first[..], &rest[..])
            && !self.shared.devices.vmgenid().wait_for_driver(TIMEOUT)
        {
            log::warn(format_args!(
                "hart {hart} has not taken the new generation ID within {TIMEOUT:?}; until it \
                 does, the guest's random bytes are those of the snapshot's other clones"
            ));
        }
        resume(&rest);
    }
}
