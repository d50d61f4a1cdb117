//! A hart's thread: the loop around `KVM_RUN`, and in it the one point where events are delivered.
//!
//! ```text
//! loop {
//!     answer the doorbell          kicks, requests, counter alarms
//!     park, if the VM is paused or a debugger holds the hart
//!     deliver an event, if one may be due
//!     KVM_RUN, and serve the exit
//! }
//! ```

mod bridged;
mod counters;
mod debug;
mod kvm_pmu;
mod link;
pub mod presence;
mod registers;
mod roll_call;
mod sampler;
pub mod saved;
mod sbi;
mod sbi_timer;
mod signals;
mod timer;
mod trap;

use std::mem::take;
use std::sync::Arc;

use vsbi::abi::sse::EventId;
use vsbi::platform::{Reg, Registers as _};
use vsbi::pmu::Pmu;
use vsbi::sse::{Obstacle, Origin};

pub use counters::{F_SETOWN_EX, F_SETSIG, OverflowSource, probe_perf};
pub use debug::{CORE_NAMES, PRESERVED, Refusal, SSTATUS_FS};
pub use link::{Link, Reply};
pub use registers::Registers;
pub use roll_call::RollCall;
pub use sampler::Tally;
pub use saved::thread_usage;
pub use signals::{KICK, cut_run_short, install_signal_handlers, signal_this_thread};
pub use timer::SignalTimer;

use super::bridge::Mailbox;
use super::kvm::{self, Access, Exit, Vcpu};
use super::reports::Report;
use super::shared::Shared;
use crate::devices::finisher;
use crate::doorbell::{Reason, Reasons};
use counters::Counters;
use presence::{Marker, Presence};
use signals::Signal;

const CSR_SEED: u64 = 0x015;

/// Everything that only a hart's own thread touches. Others reach it by [`Link::post`].
pub struct Hart {
    pub index: usize,
    pub shared: Arc<Shared>,
    pub registers: Registers,
    pub pmu: Pmu,
    counters: Counters,
    kvm_pmu: kvm_pmu::KvmPmu,
    /// KVM can lose the deadline of a `set_timer` call.
    guards_timer: bool,
    start_poll: Option<SignalTimer>,
    presence: Presence,
    debug: debug::Debug,
    state: State,
    /// Something has happened that may have made an event ready.
    delivery_due: bool,
    /// The guest has registered the overflow event, so KVM's own PMU raises it too.
    takes_overflows: bool,
    /// The guest has reached SSE through the bridge, and would miss it after a restore.
    used_bridge: bool,
    sampler: Option<Box<sampler::Sampler>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Running,
    /// Serves requests, and neither runs the guest nor enters an event.
    Paused,
    Ended,
}

impl Hart {
    /// The body of a hart's thread.
    pub fn main(index: usize, shared: Arc<Shared>, vcpu: Vcpu, marker: Marker, paused: bool) {
        shared.link(index).attach();
        signals::aim_at(&vcpu);
        let mut hart = Self {
            index,
            shared,
            kvm_pmu: kvm_pmu::KvmPmu::default(),
            guards_timer: sbi_timer::can_be_lost(&vcpu),
            start_poll: None,
            registers: Registers::new(vcpu),
            pmu: Pmu::default(),
            counters: Counters::default(),
            debug: debug::Debug::default(),
            presence: Presence::new(marker, index),
            state: if paused {
                State::Paused
            } else {
                State::Running
            },
            delivery_due: false,
            takes_overflows: false,
            used_bridge: false,
            sampler: None,
        };
        hart.run();
    }

    /// The road of an event is inlined into this, and all else kept out of it: each call on the way
    /// would copy the exit once more.
    #[inline(never)]
    fn run(&mut self) {
        while self.state != State::Ended {
            if let Err(error) = self.turn() {
                self.fail(&error);
            }
        }
    }

    #[inline(always)]
    fn turn(&mut self) -> Result<(), kvm::Error> {
        // A signal that comes from here on makes KVM_RUN return at once.
        let interrupted = self.registers.vcpu().immediate_exit();
        let reasons = self.shared.link(self.index).doorbell.take(interrupted);
        let signalled = signals::any([Signal::Alarm, Signal::KvmOverflow, Signal::Tick]);
        if (signalled || !reasons.is_empty()) && !self.answer(reasons)? {
            return Ok(());
        }
        if self.state != State::Running || self.debug.held || self.shared.is_backed_up() {
            std::thread::park();
            return Ok(());
        }
        if take(&mut self.delivery_due) && self.may_deliver()? {
            self.deliver();
        }
        self.presence.expire();
        let wanted = (u64::from(self.takes_overflows) * Mailbox::WANT_OVERFLOWS)
            | (u64::from(self.guards_timer) * Mailbox::WANT_TIMER);
        let exit = self
            .registers
            .run(self.shared.is_bridged().then_some(wanted))?;
        match exit {
            Exit::Sbi | Exit::Bridged => self.serve_sbi(exit == Exit::Bridged),
            _ => self.serve(exit),
        }
    }

    /// Acts on signals and the doorbell. Tells whether the turn can go on without a new look.
    #[cold]
    fn answer(&mut self, reasons: Reasons) -> Result<bool, kvm::Error> {
        let alarm = signals::take(Signal::Alarm);
        let overflow = signals::take(Signal::KvmOverflow);
        if overflow {
            self.raise_overflow();
        }
        if alarm || overflow || !reasons.is_empty() {
            return self.attend(reasons, alarm).map(|()| false);
        }
        if signals::take(Signal::Tick) {
            self.sample()?;
        }
        Ok(true)
    }

    /// Enters an event if one is ready, and tells whether it did.
    #[inline(always)]
    fn deliver(&mut self) -> bool {
        let entered = self.shared.sse.deliver(self.index, &mut self.registers);
        if entered.is_some() {
            self.presence.note_entry(self.registers.get(Reg::Sepc));
        }
        entered.is_some()
    }

    /// Answers the doorbell. Requests and roll calls are answered even if KVM has failed, as other
    /// threads are waiting for them.
    fn attend(&mut self, reasons: Reasons, alarm: bool) -> Result<(), kvm::Error> {
        let call = reasons
            .has(Reason::RollCall)
            .then(|| self.shared.roll_call().asked(self.index));
        let result = self
            .registers
            .make_redirectable()
            .and_then(|()| self.look_for_stop());
        if let Some(call) = call {
            self.shared.roll_call().answer(self.index, call);
        }
        if alarm {
            self.counters.note_alarm();
            if self.pmu.poll(&mut self.counters) {
                self.raise_overflow();
            }
        }
        if reasons.has(Reason::Request) {
            self.shared
                .link(self.index)
                .take_requests()
                .into_iter()
                .for_each(|request| request(self));
        }
        self.delivery_due = true;
        result
    }

    /// Serves any exit but an SBI call.
    #[cold]
    fn serve(&mut self, exit: Exit) -> Result<(), kvm::Error> {
        match exit {
            Exit::Sbi | Exit::Bridged => {}
            Exit::Interrupted => {
                if self.guards_timer && !self.shared.is_bridged() {
                    self.rescue_timer()?;
                }
                self.look_for_start()?;
            }
            Exit::BridgeMissed => self.crash(
                "made an SBI call that the bridge could not bring to us in time, and may have got a \
                 wrong result; this host's kernel does not suit the bridge (`hartbreak bridge remove`)",
            ),
            Exit::Access => {
                self.serve_access();
                self.note_store(self.registers.vcpu().access().address)?;
            }
            Exit::Csr if self.registers.vcpu().csr_number() == CSR_SEED => self.registers.vcpu_mut().answer_csr(seed()),
            // `stopei` or `sireg`, with no IMSIC or no such register in it.
            Exit::Csr => {
                self.registers.refuse_csr();
                let pc = self.register(kvm::RegId::PC)?;
                self.take_trap(trap::Exception::IllegalInstruction, pc)?;
            }
            Exit::PowerOff => self.halt(Report::PowerOff { failure: false }),
            Exit::Failure => self.halt(Report::PowerOff { failure: true }),
            Exit::Breakpoint => self.on_breakpoint()?,
            Exit::Reboot => self.halt(Report::Reboot),
            Exit::OutsideRam if self.trap_out_of_paging()? => {}
            Exit::OutsideRam => {
                self.crash("jumped to, or used an atomic or FP access on, an address outside RAM")
            }
            Exit::Other => {
                let reason = self.registers.vcpu().exit_reason();
                self.crash(&format!("made KVM exit for the unexpected reason {reason}"))
            }
        }
        Ok(())
    }

    fn serve_access(&mut self) {
        let Access {
            address,
            bytes,
            data,
        } = self.registers.vcpu().access();
        let (devices, mut loaded) = (&self.shared.devices, [0; 8]);
        let (found, kind) = match data {
            Some(data) => (devices.write(address, &data[..bytes]), "write"),
            None => (devices.read(address, &mut loaded[..bytes]), "read"),
        };
        self.registers.vcpu_mut().answer_load(loaded);
        if !found {
            self.report_stray(kind, address);
        }
        if let Some(command) =
            data.and_then(|data| finisher::Command::decode(address, &data[..bytes]))
        {
            self.obey_finisher(command);
        }
    }

    #[cold]
    fn obey_finisher(&mut self, command: finisher::Command) {
        self.halt(match command {
            finisher::Command::Pass => Report::PowerOff { failure: false },
            finisher::Command::Fail(code) => {
                crate::log::warn(format_args!(
                    "the guest gave the test finisher the code {code}"
                ));
                Report::PowerOff { failure: true }
            }
            finisher::Command::Reset => Report::Reboot,
        });
    }

    #[cold]
    fn report_stray(&mut self, access: &str, address: u64) {
        let (hart, pc) = (self.index, self.registers.get(Reg::Pc));
        crate::log::guest_fault(format_args!(
            "hart {hart} at pc {pc:#x}: ignored a {access} at {address:#x}, where there is neither RAM nor a device"
        ));
    }

    #[cold]
    fn crash(&mut self, what: &str) {
        let pc = self.registers.get(Reg::Pc);
        self.halt(Report::Fault(format!(
            "hart {} at pc {pc:#x} {what}",
            self.index
        )));
    }

    /// Ends the hart because a call to KVM has failed. The pc comes straight from KVM: the register
    /// cache would answer a failed read with an old value.
    #[cold]
    fn fail(&mut self, error: &kvm::Error) {
        let place = match self.registers.vcpu().get(kvm::RegId::PC) {
            Ok(pc) => format!("pc {pc:#x}"),
            Err(_) => "a pc that KVM does not tell".into(),
        };
        let cause = format!("hart {} at {place}: {error}", self.index);
        self.halt(Report::Fault(cause));
    }

    /// Stands still until the main thread has decided what becomes of the VM.
    #[cold]
    fn halt(&mut self, report: Report) {
        if self.state == State::Running {
            self.pause();
            self.shared.reports().send(report);
        }
    }

    fn raise_overflow(&mut self) {
        // This fails only where SSE is disabled, and the guest then polls its counters.
        let _ = self
            .shared
            .sse
            .raise(EventId::PMU_OVERFLOW, self.index, Origin::Counter);
    }

    /// Call it when the overflow event may have been registered or unregistered.
    fn check_overflow_registration(&mut self) {
        let obstacle = self.shared.sse.obstacle(EventId::PMU_OVERFLOW, self.index);
        self.takes_overflows = !matches!(
            obstacle,
            Err(_) | Ok(Some(Obstacle::Unregistered | Obstacle::HartStopped))
        );
    }

    pub fn pause(&mut self) {
        self.state = State::Paused;
        if self.pmu.pause(&mut self.counters) {
            self.raise_overflow();
        }
    }

    pub fn resume(&mut self) {
        self.state = State::Running;
        self.check_overflow_registration();
        if let Err(error) = self.pmu.resume(&mut self.counters) {
            crate::log::warn(format_args!(
                "hart {}: a counter could not be restarted: {error}",
                self.index
            ));
        }
    }

    /// Takes up the same hart of a new VM, as at power-on.
    pub fn replace_vcpu(&mut self, vcpu: Vcpu, marker: Marker) {
        signals::aim_at(&vcpu);
        self.registers = Registers::new(vcpu);
        self.presence = Presence::new(marker, self.index);
        self.used_bridge = false;
        self.kvm_pmu = kvm_pmu::KvmPmu::default();
        self.pmu.reset(&mut self.counters);
    }

    pub fn end(&mut self) {
        self.state = State::Ended;
    }
}

/// A value of Zkr's `seed`: 16 bits of entropy, or the status that says to ask again.
fn seed() -> u64 {
    const WAIT: u64 = 0b01 << 30;
    const ES16: u64 = 0b10 << 30;
    let mut entropy = [0; 2];
    match crate::devices::fill_random(&mut entropy) {
        2 => ES16 | u64::from(u16::from_ne_bytes(entropy)),
        _ => WAIT,
    }
}
