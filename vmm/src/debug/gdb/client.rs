//! One gdb, from attaching to parting: when the guest runs and stops for it.

use std::time::Instant;

use gdbstub::common::Signal;
use gdbstub::conn::Connection;
use gdbstub::stub::state_machine::GdbStubStateMachine as Stub;
use gdbstub::stub::{DisconnectReason, GdbStub, MultiThreadStopReason};

use super::target::{MAX_PACKET, Target, thread};
use super::wire::{Outbox, Wire};
use crate::debug::session::{STEP_POLL, Session};
use crate::events::{DebugEvent, VmEvent};
use crate::machine::{ExitReason, Machine, RunState};
use crate::sys::log;

type Result<T = ()> = std::result::Result<T, Parting>;
type Reason = MultiThreadStopReason<u64>;

/// Why a client is gone.
pub enum Parting {
    Detached,
    Killed,
    HungUp,
    Failed(String),
}

impl<E: std::fmt::Display> From<E> for Parting {
    fn from(error: E) -> Self {
        Self::Failed(error.to_string())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Run {
    Stopped,
    Free,
    /// A step that is not `asked` for passes one of our patches that gdb does not know at that pc.
    Stepping {
        hart: usize,
        asked: bool,
        poll: Instant,
    },
}

pub struct Client {
    wire: Wire,
    /// It is taken for each change of state, and lost only with the connection.
    stub: Option<Stub<'static, Target, Outbox>>,
    target: Target,
    /// The bytes since the last packet ended.
    unfinished: usize,
    run: Run,
    /// The guest's crash, which is put off until gdb has had its look.
    crash: Option<VmEvent>,
    /// The VM was paused before gdb came, and gdb has not run it.
    found_paused: bool,
}

impl Client {
    pub fn attach(
        machine: &mut Machine,
        wire: Wire,
    ) -> std::result::Result<Self, Box<dyn std::error::Error>> {
        let session = Session::open(machine, "gdb")?;
        let found_paused = !machine.status().is_running();
        session.stop_all()?;
        machine.stop()?;
        session.breakpoints.set_resting(true);
        let mut target = Target::new(session);
        let stub = Some(GdbStub::new(wire.outbox.clone()).run_state_machine(&mut target)?);
        machine.set_debugged(true)?;
        Ok(Self {
            wire,
            stub,
            target,
            unfinished: 0,
            run: Run::Stopped,
            crash: None,
            found_paused,
        })
    }

    pub fn is_stopped(&self) -> bool {
        self.run == Run::Stopped
    }

    pub fn deadline(&self) -> Option<Instant> {
        match self.run {
            Run::Stepping { poll, .. } => Some(poll),
            _ => None,
        }
    }

    /// Tells whether there was any input, and so may be more.
    pub fn serve(&mut self, machine: &mut Machine) -> Result<bool> {
        if let Run::Stepping { poll, .. } = &mut self.run
            && *poll <= Instant::now()
        {
            *poll = Instant::now() + STEP_POLL;
            if self.target.session.has_stepped()? {
                self.stepped(machine)?;
            }
        }
        if !self.is_stopped()
            && matches!(
                machine.status().state,
                RunState::Shutdown | RunState::Panicked
            )
        {
            self.signal(machine, self.target.current, Signal::SIGABRT)?;
        }
        let Some(input) = self.wire.receive() else {
            return Ok(false);
        };
        if input.is_empty() {
            return Err(Parting::HungUp);
        }
        input
            .into_iter()
            .try_for_each(|byte| self.feed(machine, byte))?;
        Ok(true)
    }

    fn feed(&mut self, machine: &mut Machine, byte: u8) -> Result {
        self.unfinished = if byte == b'#' { 0 } else { self.unfinished + 1 };
        if self.unfinished > MAX_PACKET {
            return Err(Parting::Failed(format!(
                "it sent a packet of more than {MAX_PACKET} bytes"
            )));
        }
        let target = &mut self.target;
        target.read = 0;
        let next = match self.stub.take() {
            Some(Stub::Idle(stub)) => stub.incoming_data(target, byte)?,
            Some(Stub::Running(stub)) => stub.incoming_data(target, byte)?,
            _ => return Err(Parting::HungUp),
        };
        match next {
            Stub::Disconnected(stub) if stub.get_reason() == DisconnectReason::Kill => {
                Err(Parting::Killed)
            }
            Stub::Disconnected(_) => Err(Parting::Detached),
            Stub::CtrlCInterrupt(stub) => {
                self.stub = Some(stub.interrupt_handled(target, None::<Reason>)?);
                self.signal(machine, self.target.current, Signal::SIGINT)
            }
            stub => {
                self.stub = Some(stub);
                match std::mem::take(&mut self.target.go) && self.is_stopped() {
                    true => self.resume(machine),
                    false => Ok(()),
                }
            }
        }
    }

    /// Carries out gdb's plan.
    fn resume(&mut self, machine: &mut Machine) -> Result {
        (self.run, self.found_paused) = (Run::Free, false);
        machine.set_debugged(false)?;
        if let Some(crash) = self.crash.take() {
            machine.handle_event(crash);
            return Ok(());
        }
        self.target.session.breakpoints.set_resting(false);
        let injected = std::mem::take(&mut self.target.injected);
        match self.target.plan.step {
            Some(hart) => self.step(machine, hart, true, injected)?,
            None => self.run_free(),
        }
        if !self.is_stopped() && machine.cont().is_err() {
            return self.signal(machine, self.target.current, Signal::SIGABRT);
        }
        Ok(())
    }

    fn run_free(&mut self) {
        let (session, plan) = (&self.target.session, &self.target.plan);
        session
            .breakpoints
            .set(self.target.breakpoints.values().copied());
        let harts = (0..session.shared.vcpus.len()).filter(|&hart| plan.runs(hart));
        harts.for_each(|hart| session.release(hart));
        self.run = Run::Free;
    }

    fn step(&mut self, machine: &mut Machine, hart: usize, asked: bool, enter: bool) -> Result {
        let poll = Instant::now() + STEP_POLL;
        self.run = Run::Stepping { hart, asked, poll };
        match self.target.session.step(hart, enter)? {
            true => Ok(()),
            false => self.stepped(machine),
        }
    }

    fn stepped(&mut self, machine: &mut Machine) -> Result {
        if let Run::Stepping {
            hart, asked: true, ..
        } = self.run
        {
            return self.signal(machine, hart, Signal::SIGTRAP);
        }
        self.target.session.stop_all()?;
        self.run_free();
        Ok(())
    }

    /// Tells whether the event has been dealt with.
    pub fn hear(&mut self, machine: &mut Machine, event: &VmEvent) -> Result<bool> {
        if let Some((hart, &DebugEvent::Hit { pc, .. })) = self.target.session.debug_event(event) {
            if self.run != Run::Free {
                self.stepped(machine)?;
            } else if self.target.breakpoints.contains_key(&pc) {
                self.stop(machine, hart, Reason::SwBreak(thread(hart)))?;
            } else {
                self.target.session.stop_all()?;
                self.step(machine, hart, false, false)?;
            }
            return Ok(true);
        }
        let signal = match event {
            VmEvent::Reset => return self.after_reset(machine).map(|()| false),
            VmEvent::Fault(_) => Signal::SIGSEGV,
            VmEvent::PowerOff { failure: true } => Signal::SIGABRT,
            _ => return Ok(false),
        };
        self.crash.get_or_insert_with(|| event.clone());
        let halted = machine.shared.on_all(|vcpu| vcpu.is_halted());
        let hart = halted.into_iter().position(|halted| halted).unwrap_or(0);
        self.signal(machine, hart, signal).map(|()| true)
    }

    /// Breakpoints outlive a reset, so that the new boot's first instructions can be caught.
    fn after_reset(&mut self, machine: &mut Machine) -> Result {
        self.crash = None;
        self.target.session.enable_guest_debug()?;
        self.target.session.stop_all()?;
        match self.run {
            Run::Stopped => Ok(()),
            _ => self.stepped(machine),
        }
    }

    fn signal(&mut self, machine: &mut Machine, hart: usize, signal: Signal) -> Result {
        let tid = thread(hart);
        self.stop(machine, hart, Reason::SignalWithThread { tid, signal })
    }

    fn stop(&mut self, machine: &mut Machine, hart: usize, reason: Reason) -> Result {
        if self.is_stopped() {
            return Ok(());
        }
        self.target.session.stop_all()?;
        machine.stop()?;
        self.target.session.breakpoints.set_resting(true);
        (self.run, self.target.current) = (Run::Stopped, hart);
        machine.set_debugged(true)?;
        self.report(reason)
    }

    fn report(&mut self, reason: Reason) -> Result {
        self.stub = match self.stub.take() {
            Some(Stub::Running(stub)) => Some(stub.report_stop(&mut self.target, reason)?),
            other => other,
        };
        // What is left over goes out when there is room.
        let _ = self.wire.send();
        Ok(())
    }

    /// The VM is ending with this status.
    pub fn dismiss(mut self, status: u8) {
        let _ = self.report(Reason::Exited(status));
    }

    /// Gives the guest back as it would be without gdb.
    pub fn part(mut self, machine: &mut Machine, parting: Parting) {
        if let Parting::Killed = parting {
            // gdb's `vKill` wants a reply, which gdbstub does not send.
            let _ = self.wire.outbox.write_all(b"$OK#9a");
        }
        let _ = self.wire.send();
        let resume =
            self.is_stopped() && (matches!(parting, Parting::Detached) || !self.found_paused);
        drop(self.target);
        drop(machine.set_debugged(false));
        if let Parting::Failed(why) = &parting {
            log::warn(format_args!("disconnected gdb: {why}"));
        }
        match (parting, self.crash) {
            (Parting::Killed, _) => machine.end(ExitReason::Quit),
            (_, Some(crash)) => machine.handle_event(crash),
            // A guest that has ended stays as it is.
            _ if resume => drop(machine.cont()),
            _ => {}
        }
    }
}
