//! The clock, and three alarms on each hart's one timer. A hart with no alarm set is never woken.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;

use crate::boot::machine;
use crate::percpu::{hart_read, hart_write, per_cpu};
use crate::preempt::IrqGuard;
use crate::trap::Frame;
use crate::{csr, perf, sbi, sched};

pub const NEVER: u64 = u64::MAX;

const NANOS_PER_SECOND: u64 = 1_000_000_000;

/// The time in ticks of the machine's timebase.
pub fn now() -> u64 {
    csr::read!("time") as u64
}

pub fn ticks(duration: Duration) -> u64 {
    let rate = machine().timebase;
    let fraction = u64::from(duration.subsec_nanos()) * rate / NANOS_PER_SECOND;
    let whole = duration.as_secs().saturating_mul(rate);
    whole.saturating_add(fraction)
}

pub fn after(duration: Duration) -> u64 {
    now().saturating_add(ticks(duration))
}

pub fn since(start: u64) -> Duration {
    let (ticks, rate) = (now().saturating_sub(start), machine().timebase);
    Duration::new(
        ticks / rate,
        (ticks % rate * NANOS_PER_SECOND / rate) as u32,
    )
}

#[derive(Clone, Copy)]
pub enum Alarm {
    Sample,
    Sleeper,
    Slice,
}

per_cpu! {
    static DEADLINES: [AtomicU64; 3] = [const { AtomicU64::new(NEVER) }; 3];
    static PROGRAMMED: AtomicU64 = AtomicU64::new(NEVER);
    static INTERRUPTS: AtomicU64 = AtomicU64::new(0);
}

/// Sets an alarm on this hart. Putting one off costs no reprogramming, only an early interrupt.
pub fn set(alarm: Alarm, deadline: u64, irq: &IrqGuard) {
    DEADLINES.get(irq)[alarm as usize].store(deadline, Relaxed);
    if deadline < hart_read!(PROGRAMMED) {
        program(deadline);
    }
}

fn program(deadline: u64) {
    hart_write!(PROGRAMMED, deadline);
    if machine().sstc {
        // SAFETY: it only decides when the next timer interrupt comes.
        unsafe { csr::change!("csrw", "stimecmp", deadline) };
    } else {
        sbi::set_timer(deadline);
    }
}

/// Programs the timer for this hart's earliest alarm, whatever it held.
pub fn reprogram(irq: &IrqGuard) {
    let deadlines = DEADLINES.get(irq).iter();
    program(deadlines.fold(NEVER, |first, next| first.min(next.load(Relaxed))));
}

/// How many timer interrupts this hart has taken. It rises on any hart that is neither idle nor hung.
pub fn heartbeat() -> u64 {
    hart_read!(INTERRUPTS)
}

pub fn interrupt(frame: &Frame) {
    let irq = IrqGuard::new();
    hart_write!(INTERRUPTS, heartbeat() + 1);
    // Alarms that are set again below share one reprogramming.
    hart_write!(PROGRAMMED, 0);
    let now = now();
    for alarm in [Alarm::Sample, Alarm::Sleeper, Alarm::Slice] {
        if DEADLINES.get(&irq)[alarm as usize].load(Relaxed) <= now {
            set(alarm, NEVER, &irq);
            match alarm {
                Alarm::Sample => perf::timer_sample(frame, &irq),
                Alarm::Sleeper => sched::wake_sleepers(now, &irq),
                Alarm::Slice => sched::end_slice(&irq),
            }
        }
    }
    reprogram(&irq);
}
