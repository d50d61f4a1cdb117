//! The exit handler: what to do each time that `KVM_RUN` returns.

use vsbi::platform::{Reg, Registers as _};

use super::Vcpu;
use super::trap::Exception;
use crate::devices::finisher::Command;
use crate::events::VmEvent;
use crate::kvm::{self, Exit, MmioAccess, RegId};
use crate::sys::{fill_random, log};

const CSR_SEED: u64 = 0x015;

impl Vcpu {
    pub(super) fn handle_exit(&mut self, exit: Exit) -> Result<(), kvm::Error> {
        match exit {
            Exit::Sbi | Exit::Bridged => self.handle_sbi(exit == Exit::Bridged)?,
            Exit::Interrupted => {
                if self.wanted.timer && !self.shared.is_bridged() {
                    self.rescue_timer()?;
                }
                self.check_for_start()?;
            }
            Exit::BridgeMissed => self.crash(
                "made an SBI call that the bridge could not bring to us in time, and may have got a \
                 wrong result; this host's kernel does not suit the bridge (`hartbreak bridge remove`)",
            ),
            Exit::Mmio => self.handle_mmio()?,
            Exit::Csr if self.registers.vcpu().csr_number() == CSR_SEED => {
                self.registers.vcpu_mut().answer_csr(seed());
            }
            // `stopei` or `sireg`, with no IMSIC or no such register in it.
            Exit::Csr => {
                self.registers.refuse_csr();
                let pc = self.register(RegId::PC)?;
                self.take_trap(Exception::IllegalInstruction, pc)?;
            }
            Exit::PowerOff => self.halt(VmEvent::PowerOff { failure: false }),
            Exit::Failure => self.halt(VmEvent::PowerOff { failure: true }),
            Exit::Reboot => self.halt(VmEvent::Reboot),
            Exit::Breakpoint => self.call_hook(|vcpu| &mut vcpu.debug.on_breakpoint)?,
            Exit::OutsideRam if self.trap_out_of_paging()? => {}
            Exit::OutsideRam => self.crash("jumped to, or used an atomic or FP access on, an address outside RAM"),
            Exit::Other => {
                let reason = self.registers.vcpu().exit_reason();
                self.crash(&format!("made KVM exit for the unexpected reason {reason}"));
            }
        }
        Ok(())
    }

    #[cold]
    fn handle_mmio(&mut self) -> Result<(), kvm::Error> {
        let MmioAccess {
            address,
            bytes,
            data,
        } = self.registers.vcpu().mmio_access();
        let (bus, mut loaded) = (&self.shared.devices.bus, [0; 8]);
        let (found, access) = match data {
            Some(data) => (bus.write(address, &data[..bytes]), "write"),
            None => (bus.read(address, &mut loaded[..bytes]), "read"),
        };
        self.registers.vcpu_mut().answer_load(loaded);
        if !found {
            let (hart, pc) = (self.index, self.registers.get(Reg::Pc));
            log::guest_fault(format_args!(
                "hart {hart} at pc {pc:#x}: ignored a {access} at {address:#x}, where there is neither RAM nor a device"
            ));
        }
        match data.and_then(|data| Command::decode(address, &data[..bytes])) {
            Some(Command::Pass) => self.halt(VmEvent::PowerOff { failure: false }),
            Some(Command::Fail(code)) => {
                log::warn(format_args!(
                    "the guest gave the test finisher the code {code}"
                ));
                self.halt(VmEvent::PowerOff { failure: true });
            }
            Some(Command::Reset) => self.halt(VmEvent::Reboot),
            None => {}
        }
        self.note_store(address)
    }

    /// `what` continues "hart N at pc X".
    pub fn crash(&mut self, what: &str) {
        let pc = self.registers.get(Reg::Pc);
        self.halt(VmEvent::Fault(format!(
            "hart {} at pc {pc:#x} {what}",
            self.index
        )));
    }
}

/// A value of Zkr's `seed`: 16 bits of entropy, or the status that says to ask again.
fn seed() -> u64 {
    const WAIT: u64 = 0b01 << 30;
    const ES16: u64 = 0b10 << 30;
    let mut entropy = [0; 2];
    match fill_random(&mut entropy) {
        2 => ES16 | u64::from(u16::from_ne_bytes(entropy)),
        _ => WAIT,
    }
}
