//! Supervisor Software Events: handlers that run whether or not interrupts are on.
//!
//! ```ignore
//! let event = Event::register(EventId::LOCAL_SOFTWARE, 0, |interrupted| {
//!     println!("at {:#x}", interrupted.frame().pc);
//! })?;
//! event.enable()?;
//! ```
//!
//! A handler runs on a stack of its own, and only a more urgent event interrupts it. It may use
//! atomics, per-CPU operations, SBI calls, `mm::peek` and `println!`. To lock, allocate or block is
//! a panic.
//!
//! The SBI keeps a local event once for each hart, and forgets it when the hart stops. This module
//! hides that: an [`Event`] of either kind is registered once and holds on all harts that are online.

mod calls;
mod entry;

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicUsize};

use vsbi::abi::sse::{Attribute, EventId, STANDARD_EVENTS, State};
use vsbi::abi::{Error, SbiResult};

use crate::hart::{Hart, Topology};
use crate::sched;
use crate::sync::SpinLock;
pub use calls::{choose_transport, inject, mask, read, state, transport, unmask, unregister};
use entry::Handler;
pub use entry::{Entry, Interrupted};

/// Changed only under the [`Topology`] lock, as is each client.
static CLIENTS: SpinLock<Vec<Arc<Client>>> = SpinLock::new(Vec::new());

struct Client {
    id: EventId,
    priority: u32,
    entry: Entry,
    enabled: AtomicBool,
    /// The ID of the hart that a global event prefers.
    preferred: AtomicUsize,
}

/// A registered event. Dropping it waits for running handlers, and unregisters it.
pub struct Event(Arc<Client>);

impl Event {
    /// Registers a handler everywhere or nowhere. A lower `priority` is more urgent.
    pub fn register(
        id: EventId,
        priority: u32,
        handler: impl Fn(&mut Interrupted) + Send + Sync + 'static,
    ) -> SbiResult<Self> {
        Self::register_boxed(id, priority, Box::new(handler))
    }

    fn register_boxed(id: EventId, priority: u32, handler: Box<Handler>) -> SbiResult<Self> {
        let topology = Topology::lock();
        let client = Arc::new(Client {
            id,
            priority,
            entry: Entry::new(id, handler),
            enabled: AtomicBool::new(false),
            preferred: AtomicUsize::new(Hart::this().id()),
        });
        client.everywhere(&topology, Client::register, Client::unregister)?;
        CLIENTS.lock().push(client.clone());
        Ok(Self(client))
    }

    /// Enables it everywhere or nowhere.
    pub fn enable(&self) -> SbiResult<()> {
        let topology = Topology::lock();
        self.0
            .everywhere(&topology, Client::enable, Client::disable)?;
        self.0.enabled.store(true, Relaxed);
        Ok(())
    }

    /// When this returns, no handler is running.
    pub fn disable(&self) -> SbiResult<()> {
        let topology = Topology::lock();
        self.0
            .everywhere(&topology, Client::disable, Client::enable)?;
        self.0.enabled.store(false, Relaxed);
        Ok(())
    }

    /// Has a global event run on this hart, for as long as the hart is online.
    pub fn prefer(&self, hart: Hart) -> SbiResult<()> {
        let _topology = Topology::lock();
        if !self.0.id.is_global() || !sched::queue_is_open(hart) {
            return Err(Error::InvalidParam);
        }
        self.0.prefer(hart)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let topology = Topology::lock();
        CLIENTS.lock().retain(|other| !Arc::ptr_eq(other, &self.0));
        sched::visit(self.0.harts(&topology).into_iter(), &mut || self.0.retire());
    }
}

type Step = fn(&Arc<Client>) -> SbiResult<()>;

/// Each method acts on this hart's instance of a local event, or on the one instance of a global.
impl Client {
    fn harts(&self, _: &Topology) -> Vec<Hart> {
        let count = if self.id.is_global() { 1 } else { usize::MAX };
        Hart::online().take(count).collect()
    }

    /// Takes a step for each instance. If one fails, it undoes the others.
    fn everywhere(self: &Arc<Self>, topology: &Topology, step: Step, undo: Step) -> SbiResult<()> {
        let harts = self.harts(topology);
        let (mut done, mut result) = (0, Ok(()));
        sched::visit(harts.iter().copied(), &mut || {
            result = result.and_then(|()| step(self));
            done += usize::from(result.is_ok());
        });
        if result.is_err() {
            sched::visit(harts[..done].iter().copied(), &mut || self.must(undo));
        }
        result
    }

    /// If the SBI will not let go of an event, its stacks and handler have to stay for ever.
    fn must(self: &Arc<Self>, step: Step) {
        if step(self).is_err() {
            core::mem::forget(self.clone());
        }
    }

    fn register(self: &Arc<Self>) -> SbiResult<()> {
        // SAFETY: every path that drops a client unregisters it first, or leaks it.
        unsafe { self.entry.register() }?;
        let mut result = calls::write(self.id, Attribute::Priority, [self.priority as usize]);
        if self.id.is_global() {
            result = result.and_then(|()| self.prefer(Hart::this()));
        }
        result.inspect_err(|_| self.must(Self::unregister))
    }

    fn unregister(self: &Arc<Self>) -> SbiResult<()> {
        calls::unregister(self.id)
    }

    fn enable(self: &Arc<Self>) -> SbiResult<()> {
        calls::enable(self.id)
    }

    /// A global event cannot be disabled while another hart is in its handler, so this waits.
    fn disable(self: &Arc<Self>) -> SbiResult<()> {
        loop {
            match calls::disable(self.id) {
                Err(Error::InvalidState) if state(self.id)? >= State::Enabled => sched::yield_now(),
                result => return result,
            }
        }
    }

    fn retire(self: &Arc<Self>) {
        if self.enabled.load(Relaxed) {
            self.must(Self::disable);
        }
        self.must(Self::unregister);
    }

    /// The attribute can be written only while the event is disabled.
    fn prefer(self: &Arc<Self>, hart: Hart) -> SbiResult<()> {
        let enabled = self.enabled.load(Relaxed);
        if enabled {
            self.disable()?;
        }
        let result = calls::write(self.id, Attribute::PreferredHart, [hart.id()]);
        if result.is_ok() {
            self.preferred.store(hart.id(), Relaxed);
        }
        if enabled {
            self.enable()?;
        }
        result
    }
}

/// The standard events that the SBI offers.
pub fn offered() -> impl Iterator<Item = EventId> {
    STANDARD_EVENTS.into_iter().filter(|&id| state(id).is_ok())
}

fn clients() -> Vec<Arc<Client>> {
    CLIENTS.lock().clone()
}

/// Gives this hart, which has just come online, the local events that the others have.
pub fn hart_arrives(_: &Topology) -> SbiResult<()> {
    for client in clients().iter().filter(|client| !client.id.is_global()) {
        client.register()?;
        if client.enabled.load(Relaxed) {
            client.enable()?;
        }
    }
    unmask();
    Ok(())
}

/// Takes this hart's local events down, and hands its global ones to the next hart.
pub fn hart_leaves(_: &Topology) {
    // First, so that a storm of events cannot hold the hart up.
    mask();
    for client in clients() {
        if !client.id.is_global() {
            client.retire();
        } else if client.preferred.load(Relaxed) == Hart::this().id() {
            client.must(|client| client.prefer(Hart::this().next()));
        }
    }
}
