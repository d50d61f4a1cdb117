//! The SSE model against its reference. Kicked harts get round to their delivery point late and in
//! any order, as threads do.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use vsbi::abi::sse::{EventId, Function, STANDARD_EVENTS};
use vsbi::platform::sstatus::{SDT, SPELP};
use vsbi::platform::{Call, Memory};
use vsbi::sse::{Notice, Origin, Progress, Reply, Sse, Ticket};

use crate::machine::{Cpu, RAM_START, Ram, Recorder};
use crate::sse_reference::{HARTS, Reference};

const BUFFER_WORDS: usize = 10;

#[derive(Clone, Debug)]
enum Action {
    /// The buffer's first words, and the call.
    Call([u64; 3], Call),
    Raise(EventId),
    /// The guest runs, and leaves these registers.
    Run(Cpu),
    AnswerKick,
    AnswerAllKicks,
    Stop,
    Start,
    Reset,
    /// Saves the model, wipes it and restores it, which the guest must not notice.
    Restore,
    TakeOver,
}

struct World {
    model: Sse<Recorder>,
    reference: Reference,
    cpus: [Cpu; HARTS],
    raised: Vec<Ticket>,
}

fn call(function: Function, given: &[u64]) -> Call {
    let mut args = [0; 6];
    args[..given.len()].copy_from_slice(given);
    Call {
        function: function as u64,
        args,
    }
}

impl World {
    /// With every hart unmasked and listening, since a random walk is slow to get there.
    fn listening(priorities: [u64; 7]) -> Self {
        let mut world = Self {
            model: Sse::new(Recorder::default(), HARTS, &STANDARD_EVENTS),
            reference: Reference::new(),
            cpus: [Cpu::default(); HARTS],
            raised: Vec::new(),
        };
        for hart in 0..HARTS {
            for (event, priority) in STANDARD_EVENTS.into_iter().zip(priorities) {
                let id = event.0.into();
                for call in [
                    call(Function::WriteAttrs, &[id, 1, 1, RAM_START]),
                    call(Function::Register, &[id, 2 * id, !id]),
                    call(Function::Enable, &[id]),
                ] {
                    world.call(hart, [priority; 3], call);
                }
            }
            world.call(hart, [0; 3], call(Function::HartUnmask, &[]));
        }
        world
    }

    fn act(&mut self, hart: usize, action: Action) {
        let started = !self.reference.stopped[hart];
        match action {
            Action::Call(words, call) if started => self.call(hart, words, call),
            Action::Raise(id) => {
                let raised = self.model.raise(id, hart, Origin::Host).unwrap();
                let event = self.reference.event(hart, id.0).unwrap();
                assert_eq!(raised.merged, event.pending);
                event.raise(true);
                let event = event.clone();
                let can_run = (0..HARTS).any(|hart| self.reference.may_enter(hart, &event));
                assert_eq!(raised.obstacle.is_none(), can_run);
                self.raised.push(raised.ticket);
            }
            Action::Run(cpu) => self.cpus[hart] = cpu,
            Action::AnswerKick => {
                if self.model.host().kicked.borrow_mut().remove(&hart) {
                    self.deliver(hart);
                }
            }
            Action::AnswerAllKicks => self.settle(),
            Action::Stop => {
                self.model.stop_hart(hart);
                self.reference.stop(hart);
            }
            Action::Start => {
                self.model.set_stopped(hart, false);
                self.reference.stopped[hart] = false;
            }
            Action::Reset => {
                self.model.reset();
                self.reference = Reference {
                    stopped: self.reference.stopped,
                    ..Reference::new()
                };
            }
            Action::Restore => {
                let saved = self.model.save();
                self.model.reset();
                self.model.restore(&saved).unwrap();
                assert_eq!(self.model.save(), saved);
                // As a VM does when it resumes.
                self.model.host().kicked.borrow_mut().extend(0..HARTS);
            }
            Action::TakeOver => {
                let fresh = Reference {
                    stopped: self.reference.stopped,
                    ..Reference::new()
                };
                let old = std::mem::replace(&mut self.reference, fresh).events;
                for (event, old) in self.reference.events.iter_mut().zip(&old) {
                    if old.pending && old.roams {
                        event.raise(true);
                    }
                }
                let running = old.iter().filter_map(|event| event.running_on);
                assert_eq!(self.model.take_over(), running.count() as u64);
            }
            Action::Call(..) => (),
        }
        self.compare_reports();
    }

    fn call(&mut self, hart: usize, words: [u64; 3], call: Call) {
        let ram = Ram::new(BUFFER_WORDS);
        for (address, word) in (RAM_START..).step_by(8).zip(words) {
            ram.write(address, word);
        }
        let (expected_ram, mut expected_cpu) = (ram.clone(), self.cpus[hart]);
        let completed = (call.function == Function::Complete as u64)
            .then(|| self.reference.complete(hart, &mut expected_cpu));
        let reply = self.model.call(hart, call, &mut self.cpus[hart], &ram);
        let more = !matches!(reply, Reply::Resumed { more: false, .. });
        let expected = match completed.flatten().map(EventId) {
            Some(event) => Reply::Resumed { event, more },
            None => Reply::Return(self.reference.call(hart, call, &expected_ram).map(|()| 0)),
        };
        assert_eq!(reply, expected);
        assert_eq!((ram, self.cpus[hart]), (expected_ram, expected_cpu));
        self.deliver(hart);
        assert!(more || self.cpus[hart] == expected_cpu);
    }

    /// The model may leave an event to another hart that can take it; it has no other freedom.
    fn deliver(&mut self, hart: usize) {
        let mut expected = self.cpus[hart];
        let entered = self.model.deliver(hart, &mut self.cpus[hart]);
        let entered = entered.map(|id| self.reference.event(hart, id.0).unwrap().clone());
        let reference = &self.reference;
        for event in &reference.events {
            let takers: Vec<_> = (0..HARTS)
                .filter(|&hart| reference.may_enter(hart, event))
                .collect();
            let preferred = event.words[3] == hart as u64 && takers.contains(&hart);
            if preferred || takers == [hart] {
                let served = entered
                    .as_ref()
                    .is_some_and(|entered| entered.rank() <= event.rank());
                assert!(served, "hart {hart} passed over {event:x?}");
            }
        }
        if let Some(event) = entered {
            assert!(
                reference.may_enter(hart, &event),
                "hart {hart} entered {event:x?}"
            );
            self.reference
                .event(hart, event.id)
                .unwrap()
                .enter(hart, &mut expected);
        }
        assert_eq!(self.cpus[hart], expected);
    }

    /// Once every kick is answered, no event may be left that a hart could enter.
    fn settle(&mut self) {
        for round in 0.. {
            assert!(round < 100, "the harts keep kicking each other");
            let Some(hart) = self.model.host().kicked.borrow_mut().pop_last() else {
                break;
            };
            self.deliver(hart);
        }
        for event in &self.reference.events {
            let taker = (0..HARTS).find(|&hart| self.reference.may_enter(hart, event));
            assert_eq!(taker, None, "nobody was kicked for {event:x?}");
        }
    }

    fn compare_reports(&mut self) {
        let locals = (0..HARTS).flat_map(|hart| self.model.hart_report(hart).events);
        for report in locals.chain(self.model.global_report()) {
            let event = self.reference.event(report.hart, report.id.0).unwrap();
            assert_eq!(
                (
                    report.state as u64,
                    report.pending,
                    report.running_on,
                    report.hart as u64
                ),
                (event.state, event.pending, event.running_on, event.words[3]),
            );
            let counts = report.counts;
            let accounted = counts.merged + counts.dropped + counts.delivered;
            assert_eq!(counts.raised, accounted + u64::from(report.pending));
            let ended = counts.completed + counts.abandoned;
            assert_eq!(
                counts.delivered,
                ended + u64::from(report.running_on.is_some())
            );
        }
    }
}

fn event() -> impl Strategy<Value = EventId> {
    select(&STANDARD_EVENTS[..])
}

/// Mostly small, now and then at an edge.
fn number(below: u64) -> impl Strategy<Value = u64> {
    let edges = select(&[63, 64, 0xffff_ffff, 1 << 32, 1 << 32 | 1, u64::MAX][..]);
    prop_oneof![20 => 0..below, 2 => edges, 1 => any::<u64>()]
}

fn any_call() -> impl Strategy<Value = Call> {
    let id = prop_oneof![20 => event().prop_map(|event| event.0.into()), 1 => number(3)];
    let address =
        prop_oneof![20 => Just(RAM_START), 2 => RAM_START - 8..RAM_START + 96, 1 => number(1)];
    let functions = select(
        &[
            0, 0, 1, 1, 1, 1, 2, 2, 3, 4, 4, 4, 4, 5, 5, 6, 6, 6, 6, 6, 7, 7, 7, 7, 8, 8, 9, 10,
        ][..],
    );
    (
        functions,
        id,
        number(10),
        number(3),
        number(4),
        address,
        number(1),
    )
        .prop_map(|(function, id, first, hart, count, low, high)| {
            let a1 = if function < 2 { first } else { hart };
            Call {
                function,
                args: [id, a1, count, low, high, 0],
            }
        })
}

fn cpu() -> impl Strategy<Value = Cpu> {
    let optional = select(&[0, SPELP, SDT, SPELP | SDT][..]);
    (any::<[u64; 5]>(), 0..2_u64, optional).prop_map(
        |([pc, a6, a7, sstatus, sepc], mode, optional)| {
            let sstatus = sstatus & (!(SPELP | SDT) | optional);
            Cpu {
                pc,
                mode,
                a6,
                a7,
                sstatus,
                sepc,
                optional,
            }
        },
    )
}

fn history() -> impl Strategy<Value = Vec<(usize, Action)>> {
    let words = proptest::array::uniform3(number(3));
    let action = prop_oneof![
        300 => (words, any_call()).prop_map(|(words, call)| Action::Call(words, call)),
        50 => event().prop_map(Action::Raise),
        30 => cpu().prop_map(Action::Run),
        30 => Just(Action::AnswerKick),
        30 => Just(Action::AnswerAllKicks),
        4 => Just(Action::Stop),
        20 => Just(Action::Start),
        1 => Just(Action::Reset),
        20 => Just(Action::Restore),
        1 => Just(Action::TakeOver),
    ];
    vec((0..HARTS, action), 0..250)
}

fn priorities() -> impl Strategy<Value = [u64; 7]> {
    proptest::array::uniform7(0..3_u64)
}

proptest! {
    #![proptest_config(crate::config())]

    #[test]
    fn any_history_agrees_with_the_reference(priorities in priorities(), history in history()) {
        let mut world = World::listening(priorities);
        for (hart, action) in history {
            world.act(hart, action);
        }
        world.settle();

        // Whoever waits for a raise hears of its end exactly once.
        let notices = world.model.host().notices.borrow();
        for &raised in &world.raised {
            let is_end = |notice: &&Notice| matches!(notice, Notice::Ended { ticket, .. } if *ticket == raised);
            let over = world.model.progress(raised) == Progress::Ended;
            prop_assert_eq!(notices.iter().filter(is_end).count(), usize::from(over));
        }
    }

    /// This one owes nothing to the reference: handlers that change nothing leave no trace.
    #[test]
    fn nested_handlers_put_every_register_back(
        priorities in priorities(),
        before in cpu(),
        events in vec(event(), 1..12),
    ) {
        let (model, mut cpu) = (World::listening(priorities).model, before);
        for event in events {
            model.raise(event, 0, Origin::Host).unwrap();
            model.deliver(0, &mut cpu);
        }
        prop_assert_ne!(cpu, before);
        let complete = call(Function::Complete, &[]);
        while let Reply::Resumed { .. } = model.call(0, complete, &mut cpu, &Ram::new(0)) {
            model.deliver(0, &mut cpu);
        }
        prop_assert_eq!(cpu, before);
    }
}
