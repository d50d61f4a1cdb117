//! `dump-guest-memory`

use super::Result;
use crate::dump::{self, Registers};
use crate::qmp::files::DumpGuestMemory;
use crate::qmp::{Caller, Error};
use crate::snapshot::pages::Progress;
use crate::vm::control::Control;
use crate::vm::kvm::{self, RegId, Vcpu};

pub fn dump(control: &mut Control, caller: &Caller, arguments: DumpGuestMemory) -> Result {
    let Some(name) = arguments.protocol.strip_prefix("fd:") else {
        return Err(Error::new(
            "the VM opens no path; pass a descriptor with getfd and name it as fd:NAME, or use `hartbreak dump`",
        ));
    };
    if arguments.detach || arguments.format.is_some_and(|format| format != "elf") {
        return Err(Error::new("only the format elf is written, without detach"));
    }
    let file = control.take_empty_file(caller, name)?;
    control.write_paused(false, |control| {
        let harts = control
            .machine
            .shared
            .on_all(|hart| read(hart.registers.settled()?));
        let harts: std::result::Result<Vec<_>, _> = harts.into_iter().collect();
        let (harts, ram) = (harts.map_err(Error::new)?, control.machine.pages());
        Ok(move |progress: Progress| dump::write(&file, &harts, &ram, progress))
    })
}

fn read(vcpu: &Vcpu) -> std::result::Result<Registers, kvm::Error> {
    let all = vcpu.save()?;
    let get = |id: RegId| all.get(&id.0).and_then(|words| words.first().copied());
    let word = |id| get(id).unwrap_or(0);
    Ok(Registers {
        general: std::array::from_fn(|index| word(RegId::core(index as u64))),
        float: get(RegId::FCSR).map(|fcsr| {
            std::array::from_fn(|index| match index {
                32 => fcsr,
                _ => word(RegId::float(index as u64)),
            })
        }),
        stopped: vcpu.is_stopped()?,
        mode: word(RegId::MODE),
        csrs: [
            word(RegId::SSTATUS),
            word(RegId::SIE),
            word(RegId::STVEC),
            word(RegId::SSCRATCH),
            word(RegId::SEPC),
            word(RegId::SCAUSE),
            word(RegId::STVAL),
            vcpu.get(RegId::SIP)?,
        ],
        satp: word(RegId::SATP),
    })
}
