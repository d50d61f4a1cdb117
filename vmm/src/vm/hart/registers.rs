//! A cache of the registers that events involve.
//!
//! KVM moves one register per ioctl, and those ioctls are most of what an event costs. So each is
//! read at most once per exit, not at all if the exit or the bridge told us its value, and written
//! only if it has changed by the time the guest runs again.

use vsbi::platform::Reg;
use vsbi::platform::sstatus::SPP;

use super::bridged::Calls;
use crate::vm::bridge::Mirror;
use crate::vm::kvm::{self, Exit, RegId, SbiExit, Vcpu};

/// In the order of [`Reg`].
const IDS: [RegId; 6] = [
    RegId::PC,
    RegId::MODE,
    RegId::A6,
    RegId::A7,
    RegId::SSTATUS,
    RegId::SEPC,
];

/// The length of `ecall`.
pub const ECALL_BYTES: u64 = 4;

/// What the next `KVM_RUN` will do before anything else.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Unfinished {
    Nothing,
    /// Store `a0` and `a1`, and step the pc. We can allow for that.
    SbiCall,
    /// Write a register that we do not know, and step the pc by a length that we do not know.
    Access,
}

/// Values for some of the registers. Emptying it is one store, which every exit does.
#[derive(Debug, Default)]
struct Values {
    present: u32,
    values: [u64; IDS.len()],
}

impl Values {
    #[inline(always)]
    fn get(&self, index: usize) -> Option<u64> {
        (self.present >> index & 1 != 0).then_some(self.values[index])
    }

    #[inline(always)]
    fn set(&mut self, index: usize, value: u64) {
        self.present |= 1 << index;
        self.values[index] = value;
    }
}

/// Owns the vCPU, so that nothing reaches KVM's copy of a register behind the cache's back.
pub struct Registers {
    vcpu: Vcpu,
    calls: Calls,
    unfinished: Unfinished,
    /// What the guest will find if we write nothing.
    known: Values,
    /// What it is to find instead.
    wanted: Values,
    /// The model's reads cannot fail, so a failure waits here and keeps the guest from running.
    failure: Option<kvm::Error>,
}

impl Registers {
    pub(super) fn new(vcpu: Vcpu) -> Self {
        Self {
            vcpu,
            calls: Calls::default(),
            unfinished: Unfinished::Nothing,
            known: Values::default(),
            wanted: Values::default(),
            failure: None,
        }
    }

    pub(super) fn vcpu(&self) -> &Vcpu {
        &self.vcpu
    }

    pub(super) fn vcpu_mut(&mut self) -> &mut Vcpu {
        &mut self.vcpu
    }

    /// The vCPU with nothing cached and nothing unfinished, for access to any of its state.
    pub fn settled(&mut self) -> Result<&mut Vcpu, kvm::Error> {
        self.write_back()?;
        if self.unfinished != Unfinished::Nothing {
            self.vcpu.finish_instruction()?;
        }
        (self.unfinished, self.known.present) = (Unfinished::Nothing, 0);
        Ok(&mut self.vcpu)
    }

    /// Leaves the hart before the instruction of an [`Exit::Csr`].
    pub(super) fn refuse_csr(&mut self) {
        self.vcpu.refuse_csr();
        self.unfinished = Unfinished::Nothing;
    }

    /// Makes it safe to send the hart elsewhere.
    pub(super) fn make_redirectable(&mut self) -> Result<(), kvm::Error> {
        if self.unfinished == Unfinished::Access {
            self.settled()?;
        }
        Ok(())
    }

    /// `bridge` is as for [`Vcpu::run`].
    #[inline(always)]
    pub(super) fn run(&mut self, bridge: Option<u64>) -> Result<Exit, kvm::Error> {
        self.write_back()?;
        (self.unfinished, self.known.present) = (Unfinished::Nothing, 0);
        let mut exit = self.vcpu.run(bridge)?;
        self.unfinished = match exit {
            Exit::Sbi => Unfinished::SbiCall,
            Exit::Access | Exit::Csr => Unfinished::Access,
            _ => Unfinished::Nothing,
        };
        if bridge.is_some() {
            self.read_mirror();
            exit = self.calls.interpret(&mut self.vcpu, exit)?;
        }
        Ok(exit)
    }

    /// The call that the last run ended with. It tells three registers.
    #[inline(always)]
    pub(super) fn sbi_call(&mut self, bridged: bool) -> &SbiExit {
        let exit = match bridged {
            true => &self.vcpu.mailbox().call,
            false => self.vcpu.sbi_call(),
        };
        // An `ecall` from user mode goes to the guest's kernel, never to KVM.
        self.known.set(Reg::Mode as usize, 1);
        self.known.set(Reg::A6 as usize, exit.call.function);
        self.known.set(Reg::A7 as usize, exit.extension);
        exit
    }

    #[inline]
    fn read_mirror(&mut self) {
        let step = self.step(RegId::PC);
        let mailbox = self.vcpu.mailbox();
        if let Some(&Mirror {
            pc,
            mode,
            a6,
            a7,
            sstatus,
            sepc,
        }) = mailbox.mirror()
        {
            let mode = u64::from(mode & SPP != 0);
            self.known = Values {
                present: u32::MAX,
                values: [pc.wrapping_add(step), mode, a6, a7, sstatus, sepc],
            };
        }
    }

    /// Gives the last exit's call its `a0` and `a1`. `kvms` are those of a call that KVM finished.
    #[inline(always)]
    pub(super) fn answer_sbi(&mut self, ours: [u64; 2], kvms: [u64; 2]) -> Result<(), kvm::Error> {
        if self.unfinished == Unfinished::SbiCall {
            self.vcpu.answer_sbi(ours);
            return Ok(());
        }
        for (index, id) in [RegId::A0, RegId::A1].into_iter().enumerate() {
            if ours[index] != kvms[index] {
                self.vcpu.set(id, ours[index])?;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn write_back(&mut self) -> Result<(), kvm::Error> {
        if self.failure.is_some() {
            return self.failure.take().map_or(Ok(()), Err);
        }
        if self.wanted.present == 0 {
            return Ok(());
        }
        for (index, id) in IDS.into_iter().enumerate() {
            if let Some(value) = self.wanted.get(index) {
                self.vcpu.set(id, value.wrapping_sub(self.step(id)))?;
            }
        }
        (self.wanted.present, self.known.present) = (0, 0);
        Ok(())
    }

    #[inline(never)]
    fn fetch(&mut self, index: usize) -> u64 {
        match self.vcpu.get(IDS[index]) {
            Ok(value) => self
                .known
                .set(index, value.wrapping_add(self.step(IDS[index]))),
            Err(failure) => self.failure = Some(failure),
        }
        self.known.values[index]
    }

    /// What KVM is yet to add to a register.
    fn step(&self, id: RegId) -> u64 {
        if id == RegId::PC && self.unfinished == Unfinished::SbiCall {
            ECALL_BYTES
        } else {
            0
        }
    }
}

impl vsbi::platform::Registers for Registers {
    #[inline(always)]
    fn get(&mut self, reg: Reg) -> u64 {
        let index = reg as usize;
        let cached = self.wanted.get(index).or(self.known.get(index));
        cached.unwrap_or_else(|| self.fetch(index))
    }

    #[inline(always)]
    fn set(&mut self, reg: Reg, value: u64) {
        let index = reg as usize;
        match self.known.get(index) == Some(value) {
            true => self.wanted.present &= !(1 << index),
            false => self.wanted.set(index, value),
        }
    }
}
