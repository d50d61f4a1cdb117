//! The sampling profiler.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use vsbi::abi::SbiResult;

use super::ring::Ring;
use super::{Plan, Sampler};
use crate::debug::CallChain;
use crate::hart::Hart;
use crate::trap::Frame;
use crate::trap::frame::SP;
use crate::{mm, sched};

/// Sizes in bytes.
#[derive(Clone, Copy)]
pub struct Buffers {
    /// Of each hart's ring of samples.
    pub ring: usize,
    /// The most that a sample copies of a user stack.
    pub user_stack: usize,
}

impl Default for Buffers {
    fn default() -> Self {
        Self {
            ring: 128 * 1024,
            user_stack: 256,
        }
    }
}

pub struct Sample<'a> {
    /// The sampled pc and its callers: the kernel's part, then the user's.
    pub chain: &'a [usize],
    /// From the user's `sp` up to the limit, the stack's end or the first absent page.
    pub user_stack: &'a [usize],
}

struct Samples {
    /// By hart ID.
    rings: Vec<Ring>,
    lost: AtomicU64,
}

pub struct Profiler {
    samples: Arc<Samples>,
    sampler: Sampler,
}

const WORD: usize = size_of::<usize>();
/// Parts a record's chain from its stack. No chain holds it.
const END_OF_CHAIN: usize = 0;

impl Profiler {
    pub fn start(plan: Plan, buffers: Buffers) -> SbiResult<Self> {
        let sampled = |id| Hart::new(id).is_some_and(|hart| plan.hart.unwrap_or(hart) == hart);
        let ring = |id| Ring::new(if sampled(id) { buffers.ring / WORD } else { 0 });
        let samples = Arc::new(Samples {
            rings: (0..Hart::id_limit()).map(ring).collect(),
            lost: AtomicU64::new(0),
        });
        let shared = samples.clone();
        let sampler = Sampler::start(plan, move |frame| {
            let stack = user_stack(frame).take(buffers.user_stack / WORD);
            let record = CallChain::of(frame).chain([END_OF_CHAIN]).chain(stack);
            if !shared.rings[Hart::this().id()].push(record) {
                shared.lost.fetch_add(1, Relaxed);
            }
        })?;
        Ok(Self { samples, sampler })
    }

    /// Takes out the samples that have gathered.
    pub fn drain(&mut self, take: &mut dyn FnMut(Sample)) {
        for ring in &self.samples.rings {
            ring.drain(|record| {
                let length = record.iter().take_while(|&&pc| pc != END_OF_CHAIN).count();
                take(Sample {
                    chain: &record[..length],
                    user_stack: &record[length + 1..],
                });
            });
        }
    }

    /// How many samples found their ring full.
    pub fn lost(&self) -> u64 {
        self.samples.lost.load(Relaxed)
    }

    pub fn throttled(&self) -> u64 {
        self.sampler.throttled()
    }
}

/// The current task's user stack, as far as it is present. A handler may page nothing in.
fn user_stack(frame: &Frame) -> impl Iterator<Item = usize> {
    let sp = sched::with_current(|task| {
        task.space()?;
        match frame.in_user_mode() {
            true => Some(frame.x[SP]),
            // Half-way through trap entry this is the previous trap's, which is harmless.
            false => mm::peek(task.user_frame() as usize + SP * WORD),
        }
    });
    // A user's `sp` may point anywhere, and must not lead the copy into the kernel.
    let end = mm::paging::USER_STACK.end;
    (sp.unwrap_or(end)..end).step_by(WORD).map_while(mm::peek)
}
