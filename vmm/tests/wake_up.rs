//! A model check of raise, kick and deliver: no wake-up is lost, and nothing is delivered twice.
//!
//! The SSE state machine and the requests are the real code, on shuttle's locks and atomics. Only
//! the hart's loop and KVM are stood in for. Nothing kicks a hart until every occurrence has ended,
//! so a lost wake-up shows as a deadlock.

#![cfg(not(target_arch = "riscv64"))]

#[path = "../../vsbi/tests/properties/machine.rs"]
#[allow(dead_code, reason = "its host is for one thread")]
mod machine;
#[path = "../src/vcpu/requests.rs"]
#[expect(dead_code, reason = "no hart waits for another here")]
mod requests;

use std::ops::DerefMut;
use std::sync::Arc;

use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::sync::atomic::{self, AtomicU8, Ordering};
use shuttle::sync::{Condvar, Mutex};
use shuttle::{Config, FailurePersistence, Runner, thread};
use vsbi::abi::sse::{EventId, Function};
use vsbi::platform::Call;
use vsbi::sse::{Host, Notice, Origin, Reply, Sse, Ticket};

use machine::{Cpu, Ram};
use requests::{Request, Requests};

const HARTS: usize = 2;
const LOCAL: EventId = EventId::LOCAL_SOFTWARE;
const GLOBAL: EventId = EventId::GLOBAL_SOFTWARE;
const URGENT: EventId = EventId::LOCAL_HIGH_RAS;
/// For each of the two schedulers, in each test.
const SCHEDULES: usize = 1500;
const SEED: u64 = 0x55e;

struct Lock<T>(Mutex<T>);

impl<T> vsbi::sse::Lock<T> for Lock<T> {
    fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    fn lock(&self) -> impl DerefMut<Target = T> {
        self.0.lock().unwrap()
    }
}

#[derive(Default)]
struct Kicker {
    requests: Requests,
    immediate_exit: AtomicU8,
    asleep: (Mutex<()>, Condvar),
}

impl Kicker {
    fn kick(&self, request: Request) {
        self.requests.make(request, || {
            self.immediate_exit.store(1, Ordering::SeqCst);
            drop(self.asleep.0.lock());
            self.asleep.1.notify_one();
        });
    }

    /// `KVM_RUN` of a guest that is in `wfi`.
    fn wait(&self) {
        let quiet = |_: &mut ()| self.immediate_exit.load(Ordering::SeqCst) == 0;
        drop(
            self.asleep
                .1
                .wait_while(self.asleep.0.lock().unwrap(), quiet),
        );
    }
}

#[derive(Default)]
struct Record {
    entered: Vec<Ticket>,
    ended: Vec<Ticket>,
    scripts_done: usize,
}

#[derive(Default)]
struct Harts {
    kickers: [Kicker; HARTS],
    record: Mutex<Record>,
    changed: Condvar,
}

impl Harts {
    fn update(&self, change: impl FnOnce(&mut Record)) {
        change(&mut self.record.lock().unwrap());
        self.changed.notify_all();
    }

    fn wait_until(&self, done: impl Fn(&Record) -> bool) {
        drop(
            self.changed
                .wait_while(self.record.lock().unwrap(), |record| !done(record)),
        );
    }
}

impl Host for Harts {
    type Lock<T> = Lock<T>;

    fn kick(&self, hart: usize) {
        self.kickers[hart].kick(Request::Event);
    }

    fn observe(&self, notice: Notice) {
        self.update(|record| {
            let (list, ticket) = match notice {
                Notice::Entered { ticket, .. } => (&mut record.entered, ticket),
                Notice::Ended { ticket, .. } => (&mut record.ended, ticket),
            };
            assert!(!list.contains(&ticket), "twice: {notice:?}");
            list.push(ticket);
        });
    }
}

/// What a guest does outside its handlers, before it idles.
#[derive(Clone, Copy)]
enum Step {
    Mask,
    Unmask,
    Inject(EventId, usize),
    Stop,
}

fn call(sse: &Sse<Harts>, hart: usize, cpu: &mut Cpu, function: Function, args: [u64; 2]) -> Reply {
    let call = Call {
        function: function as u64,
        args: [args[0], args[1], 0, 0, 0, 0],
    };
    sse.call(hart, call, cpu, &Ram::new(0))
}

/// The shape of `Hart::turn`. A request ends it.
fn run_hart(sse: &Sse<Harts>, hart: usize, script: &[Step]) {
    let (kicker, mut cpu) = (&sse.host().kickers[hart], Cpu::default());
    let (mut script, mut handlers, mut due) = (script.iter(), Vec::new(), false);
    let mut idle = false;
    loop {
        let pending = kicker.requests.take(&kicker.immediate_exit);
        if pending.has(Request::Work) {
            return;
        } else if !pending.is_empty() {
            due = true;
            continue;
        }
        if std::mem::take(&mut due) {
            handlers.extend(sse.deliver(hart, &mut cpu));
        }
        let mut call = |function, args| {
            due = true;
            call(sse, hart, &mut cpu, function, args)
        };
        if let Some(event) = handlers.pop() {
            let reply = call(Function::Complete, [0; 2]);
            due = reply != Reply::Resumed { event, more: false };
            assert_eq!(reply, Reply::Resumed { event, more: due });
            continue;
        }
        match script.next() {
            Some(Step::Mask) => _ = call(Function::HartMask, [0; 2]),
            Some(Step::Unmask) => _ = call(Function::HartUnmask, [0; 2]),
            Some(&Step::Inject(event, on)) => {
                _ = call(Function::Inject, [event.0.into(), on as u64])
            }
            Some(Step::Stop) => sse.stop_hart(hart),
            None if std::mem::replace(&mut idle, true) => kicker.wait(),
            None => sse.host().update(|record| record.scripts_done += 1),
        }
    }
}

/// Both harts listen for every event, and the global one prefers hart 0. They run `scripts`, while
/// each list in `raises` is raised by a thread of the host's.
fn scenario(scripts: [&'static [Step]; HARTS], raises: &'static [&'static [(EventId, usize)]]) {
    let sse = Arc::new(Sse::new(Harts::default(), HARTS, &[URGENT, LOCAL, GLOBAL]));
    for hart in 0..HARTS {
        for event in [URGENT, LOCAL, GLOBAL] {
            for function in [Function::Register, Function::Enable, Function::HartUnmask] {
                call(
                    &sse,
                    hart,
                    &mut Cpu::default(),
                    function,
                    [event.0.into(), 0],
                );
            }
        }
    }
    let harts = [0, 1].map(|hart| {
        let sse = sse.clone();
        thread::spawn(move || run_hart(&sse, hart, scripts[hart]))
    });
    let raisers = raises.iter().map(|&list| {
        let sse = sse.clone();
        let raise = move |&(event, hart)| sse.raise(event, hart, Origin::Host).unwrap().ticket;
        thread::spawn(move || Vec::from_iter(list.iter().map(raise)))
    });
    let raisers = Vec::from_iter(raisers).into_iter();
    let tickets = Vec::from_iter(raisers.flat_map(|raiser| raiser.join().unwrap()));

    let host = sse.host();
    host.wait_until(|record| record.scripts_done == HARTS);
    let counts = || {
        let locals = (0..HARTS).flat_map(|hart| sse.hart_report(hart).events);
        Vec::from_iter(locals.chain(sse.global_report()).map(|event| event.counts))
    };
    let occurrences: u64 = counts().iter().map(|it| it.raised - it.merged).sum();
    host.wait_until(|record| record.ended.len() as u64 == occurrences);
    host.kickers
        .iter()
        .for_each(|kicker| kicker.kick(Request::Work));
    harts.into_iter().for_each(|hart| hart.join().unwrap());

    assert!(
        counts()
            .iter()
            .all(|it| it.completed == it.raised - it.merged)
    );
    let record = host.record.lock().unwrap();
    assert!(tickets.iter().all(|ticket| record.entered.contains(ticket)));
}

fn check(scripts: [&'static [Step]; HARTS], raises: &'static [&'static [(EventId, usize)]]) {
    let mut config = Config::new();
    config.failure_persistence = FailurePersistence::Print;
    let scenario = move || scenario(scripts, raises);
    Runner::new(
        RandomScheduler::new_from_seed(SEED, SCHEDULES),
        config.clone(),
    )
    .run(scenario);
    Runner::new(PctScheduler::new_from_seed(SEED, 3, SCHEDULES), config).run(scenario);
}

#[test]
fn local_events_from_two_threads_wake_an_idle_hart() {
    check(
        [&[], &[]],
        &[&[(LOCAL, 0), (LOCAL, 0)], &[(URGENT, 0), (LOCAL, 0)]],
    );
}

#[test]
fn a_local_event_outlasts_masking_and_merges_with_another_harts() {
    let scripts = [&[Step::Mask, Step::Unmask][..], &[Step::Inject(LOCAL, 0)]];
    check(scripts, &[&[(LOCAL, 0)]]);
}

#[test]
fn a_global_event_goes_to_one_hart_while_both_change_their_masks() {
    let scripts = [&[Step::Mask][..], &[Step::Mask, Step::Unmask]];
    check(scripts, &[&[(GLOBAL, 0), (GLOBAL, 0)]]);
}

#[test]
fn a_global_event_that_a_guest_injects_outlives_its_preferred_hart() {
    let scripts = [&[Step::Mask, Step::Stop][..], &[Step::Inject(GLOBAL, 0)]];
    check(scripts, &[&[(URGENT, 1)]]);
}

#[test]
fn a_global_event_gets_past_a_more_urgent_handler() {
    check(
        [&[], &[Step::Mask]],
        &[&[(URGENT, 0)], &[(GLOBAL, 0), (GLOBAL, 0)]],
    );
}
