//! The SBI calls that KVM leaves to us: SSE, the PMU alias and the console.

use vm_memory::{Bytes, GuestAddress};
use vsbi::abi::{self, Error, SbiResult, pmu, sse, takeover};
use vsbi::platform::{Call, Memory, Reg, Registers as _};
use vsbi::sse::Reply;

use super::Vcpu;
use super::register_cache::ECALL_BYTES;
use crate::events::VmEvent;
use crate::kvm::{self, SbiCall};
use crate::sys::index;

pub const LEGACY_SET_TIMER: u64 = 0x00;
const LEGACY_PUTCHAR: u64 = 0x01;
const LEGACY_GETCHAR: u64 = 0x02;
const LEGACY_SHUTDOWN: u64 = 0x08;
pub const BASE: u64 = 0x10;
const BASE_PROBE: u64 = 3;
pub const TIME: u64 = 0x5449_4d45;
pub const SET_TIMER: u64 = 0;
pub const HSM: u64 = 0x48_534d;
pub const HART_STOP: u64 = 1;
pub const HART_SUSPEND: u64 = 3;
const DBCN: u64 = 0x4442_434e;
const DBCN_WRITE: u64 = 0;
const DBCN_READ: u64 = 1;
const DBCN_WRITE_BYTE: u64 = 2;

/// The most that one console call moves. The guest is told, and calls again for the rest.
const CONSOLE_CHUNK: usize = 4096;

impl Vcpu {
    pub(super) fn handle_sbi(&mut self, bridged: bool) -> Result<(), kvm::Error> {
        let exit = self.registers.sbi_call(bridged);
        // KVM has served these itself.
        match exit.extension {
            HSM if bridged => return self.note_hsm_call(exit.call.function, exit.call.args[0]),
            TIME if bridged => return self.note_set_timer(exit.call.args[0]),
            pmu::EID if bridged => return self.kvm_pmu.note_call(exit.call, self.registers.vcpu()),
            _ => {}
        }
        let is_probe = exit.extension == BASE;
        let asked = if is_probe {
            exit.call.args[0]
        } else {
            exit.extension
        };
        self.used_bridge |= bridged && self.offers(asked);
        let answer = match exit.extension {
            sse::EID | sse::ALIAS_EID if self.shared.offers_sse => self.handle_sse(exit.call)?,
            _ => self.handle_other(exit)?,
        };
        // KVM's own answer to a bridged call: that there is no such extension.
        let unknown = is_probe.then_some(0).ok_or(Error::NotSupported);
        self.registers.answer_sbi(answer, abi::encode(unknown));
        Ok(())
    }

    #[cold]
    fn handle_other(&mut self, exit: SbiCall) -> Result<[u64; 2], kvm::Error> {
        let call = exit.call;
        let [a0, a1, ..] = call.args;
        Ok(match exit.extension {
            extension if !self.offers(extension) => abi::encode(Err(Error::NotSupported)),
            pmu::ALIAS_EID => abi::encode(self.handle_pmu(call)?),
            takeover::EID if call.function == takeover::TAKE_OVER => {
                self.wanted.overflows = false;
                abi::encode(Ok(self.shared.sse.take_over()))
            }
            BASE if call.function == BASE_PROBE => abi::encode(Ok(self.offers(a0).into())),
            DBCN => abi::encode(self.handle_console(call)),
            // The legacy calls return in `a0` alone.
            LEGACY_PUTCHAR => [self.put_byte(a0), a1],
            LEGACY_SHUTDOWN => {
                self.halt(VmEvent::PowerOff { failure: false });
                [0, a1]
            }
            LEGACY_GETCHAR => {
                let mut byte = [0];
                let any = self.shared.devices.console_read(&mut byte) > 0;
                [if any { byte[0].into() } else { u64::MAX }, a1]
            }
            _ => abi::encode(Err(Error::NotSupported)),
        })
    }

    fn offers(&self, extension: u64) -> bool {
        match extension {
            takeover::EID | sse::EID | sse::ALIAS_EID => self.shared.offers_sse,
            pmu::ALIAS_EID => self.shared.offers_pmu,
            LEGACY_PUTCHAR | LEGACY_GETCHAR | LEGACY_SHUTDOWN => self.shared.offers_legacy,
            _ => matches!(extension, BASE | DBCN),
        }
    }

    fn handle_sse(&mut self, call: Call) -> Result<[u64; 2], kvm::Error> {
        self.sync_hsm()?;
        let pc = self.traced_pc();
        let reply = self
            .shared
            .sse
            .call(self.index, call, &mut self.registers, &self.shared.ram);
        if let Some((trace, pc)) = self.shared.trace().zip(pc) {
            trace.sse_call(self.index, pc, call, reply, self.registers.get(Reg::Pc));
        }
        if call.function == sse::Function::Register as u64
            || call.function == sse::Function::Unregister as u64
        {
            self.check_overflow_registration();
        }
        self.delivery_due |= match reply {
            Reply::Return(_) => call.function != sse::Function::ReadAttrs as u64,
            Reply::Resumed { more, .. } => more || self.debug.before_delivery.is_some(),
        };
        Ok(match reply {
            Reply::Return(result) => abi::encode(result),
            Reply::Resumed { .. } => [call.args[0], call.args[1]],
        })
    }

    fn handle_pmu(&mut self, call: Call) -> Result<SbiResult, kvm::Error> {
        self.sync_hsm()?;
        let had_overflow = self.pmu.has_overflow();
        let result = self.pmu.call(call, &mut self.counters, &self.shared.ram);
        if had_overflow && !self.pmu.has_overflow() {
            self.shared.sse.withdraw_overflow(self.index);
        }
        let pc = self.traced_pc();
        if let Some((trace, pc)) = self.shared.trace().zip(pc) {
            trace.pmu_call(self.index, pc, call, result);
        }
        Ok(result)
    }

    /// The address of the `ecall`, if a trace makes it worth an ioctl.
    fn traced_pc(&mut self) -> Option<u64> {
        self.shared
            .trace()
            .map(|_| self.registers.get(Reg::Pc).wrapping_sub(ECALL_BYTES))
    }

    fn handle_console(&self, call: Call) -> SbiResult {
        let [length, low, high, ..] = call.args;
        let (ram, devices) = (&self.shared.ram, &self.shared.devices);
        match call.function {
            DBCN_WRITE_BYTE => return Ok(self.put_byte(call.args[0])),
            DBCN_WRITE | DBCN_READ if high == 0 && ram.contains(low, length) => {}
            DBCN_WRITE | DBCN_READ => return Err(Error::InvalidParam),
            _ => return Err(Error::NotSupported),
        }
        let mut chunk = vec![0; index(length).min(CONSOLE_CHUNK)];
        let copied = if call.function == DBCN_WRITE {
            ram.memory
                .read_slice(&mut chunk, GuestAddress(low))
                .map(|()| devices.console().write(&chunk))
        } else {
            let read = devices.console_read(&mut chunk);
            chunk.truncate(read);
            ram.memory.write_slice(&chunk, GuestAddress(low))
        };
        copied
            .map(|()| chunk.len() as u64)
            .map_err(|_| Error::Failed)
    }

    /// Returns 0, for success.
    fn put_byte(&self, register: u64) -> u64 {
        let console = self.shared.devices.console();
        console.write(&register.to_le_bytes()[..1]);
        0
    }
}
