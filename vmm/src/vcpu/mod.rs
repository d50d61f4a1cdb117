//! A vCPU's thread. `run.rs` has the loop around `KVM_RUN`, and `exit.rs` the exit handler. Other
//! threads reach it through a [`VcpuHandle`], and get it out of the guest with a [`Kicker`].

mod exit;
mod handle;
mod hsm;
mod hsm_sync;
mod hsm_tracker;
mod kick;
pub mod pmu;
mod register_cache;
mod registers;
mod requests;
mod run;
pub mod sbi;
mod sbi_timer;
mod shared;
mod sse_host;
mod trap;

use std::sync::{Arc, atomic};

use vsbi::abi::sse::EventId;
use vsbi::pmu::Pmu;
use vsbi::sse::{Obstacle, Origin};

pub use self::handle::{Reply, VcpuHandle};
use self::hsm_tracker::HsmState;
pub use self::kick::Kicker;
use self::pmu::{Counters, KvmPmu};
use self::registers::Registers;
pub use self::shared::Shared;
pub use self::sse_host::SseHost;
pub use self::trap::Exception;
use crate::arch::instruction::Instruction;
use crate::arch::paging::AddressSpace;
use crate::events::VmEvent;
use crate::kvm::transport::Wanted;
use crate::kvm::{self, KvmVcpu, RegId};
use crate::sys::log;
use crate::sys::timer::SignalTimer;

/// Everything that only a vCPU's own thread touches. Others reach it by [`VcpuHandle::post`].
pub struct Vcpu {
    pub index: usize,
    pub shared: Arc<Shared>,
    pub registers: Registers,
    pub pmu: Pmu,
    pub counters: Counters,
    pub kvm_pmu: KvmPmu,
    pub debug: DebugHooks,
    /// Answers [`Signal::Tick`].
    pub on_tick: Option<Hook>,
    /// As a profiler last read it. Every address space maps the kernel's code alike, so an old one
    /// nearly always serves to read an instruction.
    pub last_satp: u64,
    /// The guest has reached SSE through the bridge, and would miss it after a restore.
    pub used_bridge: bool,
    wanted: Wanted,
    start_poll: Option<SignalTimer>,
    hsm: HsmState,
    /// We have looked since the guest last ran.
    hsm_is_synced: bool,
    state: State,
    /// Something has happened that may have made an event ready.
    delivery_due: bool,
}

/// Runs on the vCPU's thread, and tells whether it is to stay installed.
pub type Hook = Box<dyn FnMut(&mut Vcpu) -> Result<bool, kvm::Error>>;

/// How a debugger takes part in the run loop.
#[derive(Default)]
pub struct DebugHooks {
    /// Keeps the vCPU out of the guest.
    pub held: bool,
    /// Keeps events from being delivered.
    pub stepping: bool,
    pub on_breakpoint: Option<Hook>,
    /// Also runs right after each completion of a handler.
    pub before_delivery: Option<Hook>,
}

/// The thread follows the machine's run state. In every state it does posted work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Running,
    Paused,
    /// The guest has powered off, rebooted or crashed here. Only a new vCPU leads on.
    Halted,
}

impl Vcpu {
    /// It starts out paused.
    fn new(index: usize, shared: Arc<Shared>, vcpu: KvmVcpu) -> Self {
        let mut new = Self {
            index,
            wanted: Wanted {
                overflows: false,
                timer: sbi_timer::can_be_lost(&vcpu),
            },
            registers: Registers::new(vcpu, shared.bridge.as_ref()),
            shared,
            pmu: Pmu::default(),
            counters: Counters::default(),
            kvm_pmu: KvmPmu::default(),
            debug: DebugHooks::default(),
            on_tick: None,
            last_satp: 0,
            used_bridge: false,
            start_poll: None,
            hsm: HsmState::Running,
            hsm_is_synced: false,
            state: State::Paused,
            delivery_due: false,
        };
        new.assume_stopped(Self::starts_stopped(index));
        new
    }

    /// Takes up the same hart of a new VM, as at power-on.
    pub fn replace_vcpu(&mut self, vcpu: KvmVcpu) {
        self.registers = Registers::new(vcpu, self.shared.bridge.as_ref());
        self.assume_stopped(Self::starts_stopped(self.index));
        (self.state, self.used_bridge, self.kvm_pmu) = (State::Paused, false, KvmPmu::default());
        self.pmu.reset(&mut self.counters);
    }

    pub fn pause(&mut self) {
        if self.state == State::Running {
            self.state = State::Paused;
            if self.pmu.pause(&mut self.counters) {
                self.raise_overflow();
            }
        }
    }

    pub fn resume(&mut self) {
        if self.state == State::Paused {
            self.state = State::Running;
            self.check_overflow_registration();
            if let Err(error) = self.pmu.resume(&mut self.counters) {
                log::warn(format_args!(
                    "hart {}: a counter could not be restarted: {error}",
                    self.index
                ));
            }
        }
    }

    /// Stands still until the main thread has decided what becomes of the VM.
    fn halt(&mut self, event: VmEvent) {
        if self.state == State::Running {
            self.pause();
            self.state = State::Halted;
            self.shared.events.send(event);
        }
    }

    pub fn is_halted(&self) -> bool {
        self.state == State::Halted
    }

    pub(super) fn raise_overflow(&mut self) {
        // This fails only where SSE is disabled, and the guest then polls its counters.
        let _ = self
            .shared
            .sse
            .raise(EventId::PMU_OVERFLOW, self.index, Origin::Counter);
    }

    /// Call it when the overflow event may have been registered or unregistered.
    pub(super) fn check_overflow_registration(&mut self) {
        let obstacle = self.shared.sse.obstacle(EventId::PMU_OVERFLOW, self.index);
        self.wanted.overflows = !matches!(
            obstacle,
            Err(_) | Ok(Some(Obstacle::Unregistered | Obstacle::HartStopped))
        );
    }

    pub fn register(&mut self, id: RegId) -> Result<u64, kvm::Error> {
        self.registers.sync_regs()?.get(id)
    }

    pub fn set_register(&mut self, id: RegId, value: u64) -> Result<(), kvm::Error> {
        self.registers.sync_regs()?.set(id, value)
    }

    /// The pc, and then `x1` to `x31`.
    pub fn core_registers(&mut self) -> Result<[u64; 32], kvm::Error> {
        let mut values = [0; 32];
        for (value, index) in values.iter_mut().zip(0..) {
            *value = self.register(RegId::core(index))?;
        }
        Ok(values)
    }

    /// The last four bytes before `pc`, if they are mapped.
    pub fn instruction_before(&self, pc: u64, satp: u64) -> Option<Instruction> {
        let (space, at) = (
            AddressSpace::new(&self.shared.ram.memory, satp),
            pc.wrapping_sub(4),
        );
        let mut bytes = [0; 4];
        match at % 8 {
            // This is far cheaper than a copy.
            offset @ ..=4 => {
                bytes = *(space.word(at - offset).ok()? >> (8 * offset))
                    .to_le_bytes()
                    .first_chunk()?
            }
            _ => space.read(at, &mut bytes).ok()?,
        }
        Some(Instruction(u32::from_le_bytes(bytes)))
    }
}
