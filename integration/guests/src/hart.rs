//! Starting and stopping harts, and running code on them.

use core::arch::asm;
use core::ptr;
use core::sync::atomic::{AtomicPtr, Ordering::SeqCst};

use crate::boot::{self, MAX_HARTS};
use crate::{csr, sbi, time};

const STATUS_STOPPED: u64 = 1;

/// What a hart runs once it has a stack.
pub type Main = extern "C" fn() -> !;
type Job<'a> = &'a mut (dyn FnMut() + Send);

/// Each hart's job, from when it is posted until it is done.
static JOBS: [AtomicPtr<Job>; MAX_HARTS] = [const { AtomicPtr::new(ptr::null_mut()) }; _];

pub fn id() -> u64 {
    let id;
    // SAFETY: reads the register that the boot and event entries set.
    unsafe { asm!("mv {}, tp", out(reg) id) };
    id
}

pub fn start_at(hart: u64, main: Main) {
    let entry = boot::hart_entry as *const () as u64;
    // Firmware refuses for as long as it is still parking the hart.
    time::wait_until("the hart starts", || {
        sbi::call(sbi::HSM, 0, [hart, entry, main as *const () as u64]).is_ok()
    });
}

/// Starts a hart that idles in `wfi` between the jobs that [`on`] gives it.
pub fn start(hart: u64) {
    start_at(hart, serve);
}

pub fn stop() -> ! {
    let result = sbi::call(sbi::HSM, 1, []);
    panic!("hart_stop returned {result:?}");
}

pub fn wait_stopped(hart: u64) {
    time::wait_until("the hart stops", || {
        sbi::call(sbi::HSM, 2, [hart]) == Ok(STATUS_STOPPED)
    });
}

/// Raises a software interrupt, which ends [`idle_until`]'s wait.
pub fn wake(hart: u64) {
    // Firmware refuses while the hart is still starting, and then it is not asleep either.
    let _ = sbi::call(sbi::IPI, 0, [1, hart]);
}

/// Sleeps until `condition` holds. Only [`wake`] and events make it look again.
pub fn idle_until(mut condition: impl FnMut() -> bool) {
    loop {
        csr!(csrc sip, csr::SOFTWARE_INTERRUPT);
        if condition() {
            return;
        }
        time::wait_for_interrupt(csr::SOFTWARE_INTERRUPT);
    }
}

fn mailbox(hart: u64) -> &'static AtomicPtr<Job<'static>> {
    &JOBS[boot::index(hart)]
}

extern "C" fn serve() -> ! {
    let mailbox = mailbox(id());
    loop {
        idle_until(|| !mailbox.load(SeqCst).is_null());
        // SAFETY: `on` keeps the job alive, and its hands off it, until the mailbox is empty.
        unsafe { (*mailbox.load(SeqCst))() };
        mailbox.store(ptr::null_mut(), SeqCst);
    }
}

/// Runs `work` on a hart from [`start`], or on this one, and waits for its result.
#[track_caller]
pub fn on<T: Send>(hart: u64, mut work: impl FnMut() -> T + Send) -> T {
    if hart == id() {
        return work();
    }
    let mut result = None;
    let mut job: Job = &mut || result = Some(work());
    mailbox(hart).store((&raw mut job).cast(), SeqCst);
    wake(hart);
    time::wait_until("the job is done", || mailbox(hart).load(SeqCst).is_null());
    result.unwrap()
}

/// Makes a hart from [`start`] stop itself.
pub fn retire(hart: u64) {
    on(hart, || ());
    let mut job: Job = &mut || stop();
    mailbox(hart).store((&raw mut job).cast(), SeqCst);
    wake(hart);
    wait_stopped(hart);
    mailbox(hart).store(ptr::null_mut(), SeqCst);
}
