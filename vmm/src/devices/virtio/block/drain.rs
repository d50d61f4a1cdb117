//! The writes that a reset has overtaken, and that the host may still take from guest memory.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

/// Counts them, for all of a VM's disks. While there is one, nothing may reuse guest memory: no
/// hart may enter the guest, and no kernel may be loaded.
#[derive(Default)]
pub struct Drain {
    writes: AtomicUsize,
    on_done: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

/// One such write, until this is dropped.
pub struct Overtaken(Arc<Drain>);

impl Drain {
    pub fn is_pending(&self) -> bool {
        self.writes.load(Ordering::SeqCst) > 0
    }

    /// `action` runs whenever the last write has ended. It must not call back into the devices.
    pub fn on_done(&self, action: impl Fn() + Send + Sync + 'static) {
        self.on_done.get_or_init(|| Box::new(action));
    }

    pub(super) fn add(self: &Arc<Self>) -> Overtaken {
        self.writes.fetch_add(1, Ordering::SeqCst);
        Overtaken(self.clone())
    }
}

impl Drop for Overtaken {
    fn drop(&mut self) {
        if self.0.writes.fetch_sub(1, Ordering::SeqCst) == 1 {
            self.0.on_done.get().inspect(|action| action());
        }
    }
}
