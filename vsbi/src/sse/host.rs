//! What the SSE model needs of the program around it, and what it tells that program.

use core::ops::DerefMut;

use crate::abi::sse::EventId;

/// A mutex of the host's choice.
pub trait Lock<T> {
    /// Puts `value` behind a lock.
    fn new(value: T) -> Self;

    /// Waits for the lock.
    fn lock(&self) -> impl DerefMut<Target = T>;
}

/// The program that embeds the model.
pub trait Host {
    /// The mutex that guards the model's state.
    type Lock<T>: Lock<T>;

    /// Makes `hart` call [`Sse::deliver`](super::Sse::deliver) soon, even if it is running or in
    /// `wfi`. Must not call back into the model.
    fn kick(&self, hart: usize);

    /// Hears of an occurrence's progress. Must not call back into the model.
    fn observe(&self, notice: Notice) {
        let _ = notice;
    }

    /// Returns once the model has been told of any stop or start of `other` so far; `caller` is in
    /// a call whose answer depends on it. A host that sees harts stop and start has nothing to do.
    fn refresh(&self, caller: usize, other: usize) {
        let _ = (caller, other);
    }
}

/// Names one occurrence of an event, from becoming pending to the end of its handler.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket {
    /// The event.
    pub event: EventId,
    /// The hart that a local event belongs to.
    pub hart: Option<usize>,
    /// Which of the event's occurrences this is, counting from 1.
    pub serial: u64,
}

/// How an occurrence ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Its handler completed on this hart.
    Completed(usize),
    /// Its handler was cut short, by a stop of this hart or by a reset.
    Abandoned(usize),
    /// It was taken back or reset away before its handler was entered.
    Dropped,
}

/// A step in the life of an occurrence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    /// Its handler was entered.
    Entered {
        /// The occurrence.
        ticket: Ticket,
        /// Where the handler runs.
        hart: usize,
        /// The instruction that it interrupted.
        pc: u64,
    },
    /// It is over.
    Ended {
        /// The occurrence.
        ticket: Ticket,
        /// How it ended.
        outcome: Outcome,
    },
}
