//! What gdb's packets do to a stopped VM. Thread N is hart N - 1.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::io::Write;

use gdbstub::common::{Signal, Tid};
use gdbstub::target::ext::base::BaseOps;
use gdbstub::target::ext::base::multithread::*;
use gdbstub::target::ext::base::single_register_access::*;
use gdbstub::target::ext::breakpoints::*;
use gdbstub::target::ext::monitor_cmd::{ConsoleOutput, MonitorCmd, MonitorCmdOps, outputln};
use gdbstub::target::ext::thread_extra_info::{ThreadExtraInfo, ThreadExtraInfoOps};
use gdbstub::target::{self, TargetError, TargetResult};

use super::arch::{Core, Register, Rv64};
use super::monitor;
use crate::debug::session::Session;
use crate::kvm::{self, RegId};
use crate::vcpu::Vcpu;

const MAX_BREAKPOINTS: usize = 4096;
/// Four times what gdb is told that a packet may hold. gdbstub itself bounds neither a packet nor a read.
pub const MAX_PACKET: usize = 16 << 10;

pub struct Target {
    pub session: Session,
    /// Physical addresses by virtual ones. They are patched only while the guest runs, so gdb and
    /// snapshots read the guest's own code.
    pub breakpoints: BTreeMap<u64, u64>,
    /// The hart that gdb last heard stop.
    pub current: usize,
    /// `monitor inject` has raised an event, so the next step may enter it.
    pub injected: bool,
    /// How gdb last asked the guest to run.
    pub plan: Plan,
    /// The plan is yet to be carried out.
    pub go: bool,
    /// The bytes of memory that the current packet has asked for.
    pub read: usize,
}

#[derive(Debug, Default)]
pub struct Plan {
    /// The others stand still meanwhile, whatever gdb allows them.
    pub step: Option<usize>,
    named: BTreeSet<usize>,
    only_named: bool,
}

impl Plan {
    pub fn runs(&self, hart: usize) -> bool {
        !self.only_named || self.named.contains(&hart)
    }
}

pub fn thread(hart: usize) -> Tid {
    Tid::MIN.saturating_add(hart)
}

/// gdb shows no reason for an error, so none is sent.
fn refused(_: impl Sized) -> TargetError<Infallible> {
    TargetError::NonFatal
}

impl Target {
    pub fn new(session: Session) -> Self {
        Self {
            session,
            breakpoints: BTreeMap::new(),
            current: 0,
            injected: false,
            plan: Plan::default(),
            go: false,
            read: 0,
        }
    }

    fn hart(&self, thread: Tid) -> TargetResult<usize, Self> {
        let exists = |&hart: &usize| hart < self.session.shared.vcpus.len();
        Some(thread.get() - 1).filter(exists).ok_or(refused(()))
    }

    fn on_thread<T: Send + 'static>(
        &self,
        thread: Tid,
        request: impl FnOnce(&mut Vcpu) -> Result<T, kvm::Error> + Send + 'static,
    ) -> TargetResult<T, Self> {
        (self.session.shared.on_vcpu(self.hart(thread)?, request)).map_err(refused)
    }
}

/// Tells gdbstub that these parts of the protocol are implemented.
macro_rules! supports {
    ($($method:ident: $operations:ty),*) => {$(
        fn $method(&mut self) -> Option<$operations> {
            Some(self)
        }
    )*};
}

impl target::Target for Target {
    type Arch = Rv64;
    type Error = Infallible;

    fn base_ops(&mut self) -> BaseOps<'_, Rv64, Infallible> {
        BaseOps::MultiThread(self)
    }

    supports!(support_breakpoints: BreakpointsOps<'_, Self>, support_monitor_cmd: MonitorCmdOps<'_, Self>);
}

impl MultiThreadBase for Target {
    fn read_registers(&mut self, core: &mut Core, thread: Tid) -> TargetResult<(), Self> {
        core.0 = self.on_thread(thread, Vcpu::core_registers)?;
        Ok(())
    }

    fn write_registers(&mut self, core: &Core, thread: Tid) -> TargetResult<(), Self> {
        let mut values = (0..).map(RegId::core).zip(core.0);
        self.on_thread(thread, move |vcpu| {
            values.try_for_each(|(id, value)| vcpu.set_register(id, value))
        })
    }

    fn read_addrs(
        &mut self,
        address: u64,
        data: &mut [u8],
        thread: Tid,
    ) -> TargetResult<usize, Self> {
        self.read += data.len();
        if self.read > MAX_PACKET {
            return Err(refused(()));
        }
        let (space, address) =
            (self.session.locate(address, self.hart(thread)?)).map_err(refused)?;
        // gdb asks again for less, to find where the mapping ends.
        space.read(address, data).map_err(refused)?;
        Ok(data.len())
    }

    fn write_addrs(&mut self, address: u64, data: &[u8], thread: Tid) -> TargetResult<(), Self> {
        // An empty write is how gdb probes for binary transfers.
        if data.is_empty() {
            return Ok(());
        }
        (self.session.write(address, self.hart(thread)?, data)).map_err(refused)
    }

    fn list_active_threads(&mut self, add: &mut dyn FnMut(Tid)) -> Result<(), Infallible> {
        (0..self.session.shared.vcpus.len())
            .map(thread)
            .for_each(add);
        Ok(())
    }

    supports!(
        support_single_register_access: SingleRegisterAccessOps<'_, Tid, Self>,
        support_resume: MultiThreadResumeOps<'_, Self>,
        support_thread_extra_info: ThreadExtraInfoOps<'_, Self>
    );
}

impl SingleRegisterAccess<Tid> for Target {
    fn read_register(
        &mut self,
        thread: Tid,
        register: &'static Register,
        bytes: &mut [u8],
    ) -> TargetResult<usize, Self> {
        let value = self.on_thread(thread, |vcpu| {
            register.id.map_or(Ok(0), |id| vcpu.register(id))
        })?;
        Ok((&mut *bytes).write(&value.to_le_bytes()[..register.bytes])?)
    }

    fn write_register(
        &mut self,
        thread: Tid,
        register: &'static Register,
        bytes: &[u8],
    ) -> TargetResult<(), Self> {
        let value = bytes
            .iter()
            .rfold(0, |value, &byte| value << 8 | u64::from(byte));
        self.on_thread(thread, move |vcpu| {
            register
                .id
                .map_or(Ok(()), |id| vcpu.set_register(id, value))
        })
    }
}

impl ThreadExtraInfo for Target {
    fn thread_extra_info(&self, thread: Tid, mut buffer: &mut [u8]) -> Result<usize, Infallible> {
        let text = self
            .hart(thread)
            .map(|hart| monitor::describe_hart(&self.session.shared, hart));
        Ok(buffer
            .write(text.unwrap_or_default().as_bytes())
            .unwrap_or(0))
    }
}

/// A guest has no signals, so those that gdb passes on are ignored.
impl MultiThreadResume for Target {
    fn resume(&mut self) -> Result<(), Infallible> {
        self.go = true;
        Ok(())
    }

    fn clear_resume_actions(&mut self) -> Result<(), Infallible> {
        self.plan = Plan::default();
        Ok(())
    }

    fn set_resume_action_continue(
        &mut self,
        thread: Tid,
        _: Option<Signal>,
    ) -> Result<(), Infallible> {
        self.plan.named.extend(self.hart(thread).ok());
        Ok(())
    }

    supports!(
        support_single_step: MultiThreadSingleStepOps<'_, Self>,
        support_scheduler_locking: MultiThreadSchedulerLockingOps<'_, Self>
    );
}

impl MultiThreadSingleStep for Target {
    fn set_resume_action_step(&mut self, thread: Tid, _: Option<Signal>) -> Result<(), Infallible> {
        self.plan.step = self.plan.step.or(self.hart(thread).ok());
        Ok(())
    }
}

impl MultiThreadSchedulerLocking for Target {
    fn set_resume_action_scheduler_lock(&mut self) -> Result<(), Infallible> {
        self.plan.only_named = true;
        Ok(())
    }
}

impl Breakpoints for Target {
    supports!(support_sw_breakpoint: SwBreakpointOps<'_, Self>);
}

impl SwBreakpoint for Target {
    fn add_sw_breakpoint(&mut self, address: u64, _: usize) -> TargetResult<bool, Self> {
        if !address.is_multiple_of(2) || self.breakpoints.len() >= MAX_BREAKPOINTS {
            return Ok(false);
        }
        let (space, within) = self
            .session
            .locate(address, self.current)
            .map_err(refused)?;
        let physical = space.translate(within).map_err(refused)?;
        self.breakpoints.insert(address, physical);
        Ok(true)
    }

    fn remove_sw_breakpoint(&mut self, address: u64, _: usize) -> TargetResult<bool, Self> {
        Ok(self.breakpoints.remove(&address).is_some())
    }
}

impl MonitorCmd for Target {
    fn handle_monitor_cmd(
        &mut self,
        command: &[u8],
        mut out: ConsoleOutput<'_>,
    ) -> Result<(), Infallible> {
        outputln!(
            out,
            "{}",
            monitor::run(self, &String::from_utf8_lossy(command))
        );
        Ok(())
    }
}
