//! Finding out that a hart has stopped or started, which KVM does without telling us.
//!
//! Two facts make up for that. Starting a hart resets its registers, so a marker that we left in
//! one is gone. And from its `hart_stop` until that reset, a hart's `a7` and `a6` still name the
//! call, which spares us asking for its state on every event.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HsmState {
    Running,
    /// Its registers name `hart_stop`, yet KVM calls it runnable. It is about to stop, or has been
    /// started again and not yet reset. It must enter no event, but has lost nothing so far.
    Stopping,
    Stopped,
    /// Started, and not yet reset. It is masked, so it enters nothing.
    Starting,
}

/// What can be learnt of a hart, and where its state is kept.
pub trait Tracked {
    type Error;
    fn state(&self) -> HsmState;
    fn set_state(&mut self, state: HsmState);
    /// Whether the marker is gone. If so, it is placed again.
    fn take_reset(&mut self) -> Result<bool, Self::Error>;
    fn names_hart_stop(&mut self) -> bool;
    fn is_stopped(&mut self) -> Result<bool, Self::Error>;
}

/// Takes the hart through every state that matters since the last call. A stop is never skipped.
pub fn track<H: Tracked>(hart: &mut H) -> Result<(), H::Error> {
    if hart.take_reset()? {
        if hart.state() != HsmState::Starting {
            hart.set_state(HsmState::Stopped);
        }
        hart.set_state(HsmState::Running);
    }
    let down = matches!(hart.state(), HsmState::Stopped | HsmState::Starting);
    let state = match down || hart.names_hart_stop() {
        false => HsmState::Running,
        true if hart.is_stopped()? => HsmState::Stopped,
        true if down => HsmState::Starting,
        true => HsmState::Stopping,
    };
    hart.set_state(state);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::HsmState::*;
    use super::*;

    /// The states so far, and the answers: reset, names `hart_stop`, stopped.
    impl Tracked for (Vec<HsmState>, [bool; 3]) {
        type Error = ();
        fn state(&self) -> HsmState {
            self.0[self.0.len() - 1]
        }
        fn set_state(&mut self, state: HsmState) {
            self.0.push(state);
            self.0.dedup();
        }
        fn take_reset(&mut self) -> Result<bool, ()> {
            Ok(self.1[0])
        }
        fn names_hart_stop(&mut self) -> bool {
            self.1[1]
        }
        fn is_stopped(&mut self) -> Result<bool, ()> {
            Ok(self.1[2])
        }
    }

    #[test]
    fn no_stop_is_missed_or_seen_twice() {
        let cases: [(_, &[_]); 7] = [
            ([false, false, false], &[Running]),
            ([false, true, false], &[Running, Stopping]),
            ([false, true, true], &[Running, Stopped]),
            ([true, false, false], &[Running, Stopped, Running]),
            ([true, true, true], &[Stopping, Stopped, Running, Stopped]),
            ([false, false, false], &[Stopped, Starting]),
            ([true, false, false], &[Starting, Running]),
        ];
        for (answers, path) in cases {
            let mut hart = (vec![path[0]], answers);
            track(&mut hart).unwrap();
            assert_eq!(hart.0, path);
        }
    }
}
