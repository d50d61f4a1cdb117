//! `save-snapshot` and `sse-takeover`.

use serde_json::json;

use super::{Result, now};
use crate::qmp::files::SaveSnapshot;
use crate::qmp::{Caller, Error};
use crate::snapshot;
use crate::snapshot::pages::Progress;
use crate::vm::control::Control;
use crate::vm::control::lifecycle::RunState;

pub fn save(control: &mut Control, caller: &Caller, arguments: SaveSnapshot) -> Result {
    let file = control.take_empty_file(caller, &arguments.fdname)?;
    control.machine.check_saveable().map_err(Error::new)?;
    let disks = control.machine.shared.devices.disks().to_vec();
    // The guest's next write to a disk would make the snapshot useless.
    let may_write = disks.iter().any(|disk| !disk.option.read_only);
    let hold = arguments.resume.map_or(may_write, |resume| !resume);
    control.write_paused(hold, |control| {
        let has_ended = matches!(control.state, RunState::Shutdown | RunState::Panicked);
        if has_ended || control.ending.is_some() {
            return Err(Error::new(
                "the guest has ended, and could not go on from a snapshot; take a dump instead",
            ));
        }
        let mut state = control.machine.save().map_err(Error::new)?;
        let ram = control.machine.pages();
        Ok(move |progress: Progress| {
            state.shape.disks = snapshot::stamp_disks(&disks, progress)?;
            snapshot::write(&file, state, &ram, progress)
        })
    })
}

pub fn take_over(control: &mut Control) -> Result {
    let machine = &control.machine;
    if !machine.shared.offers_sse {
        return Err(Error::new("this VM was started with --disable-ext sse"));
    }
    machine.refresh();
    now(json!({"abandoned": machine.shared.sse.take_over()}))
}
