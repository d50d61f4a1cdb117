//! Runs a handler on an event loop whenever a descriptor becomes readable.

use std::os::fd::RawFd;

use event_manager::{EventOps, EventSet, Events, MutEventSubscriber};

struct Watch<F> {
    fd: RawFd,
    handler: F,
}

/// Watches `fd`, which `handler` must keep open. The watch is edge-triggered, so a device that
/// has no room for more input just leaves it unread, and fetches it when it has.
pub fn watch(fd: RawFd, handler: impl FnMut() + 'static) -> Box<dyn MutEventSubscriber> {
    Box::new(Watch { fd, handler })
}

impl<F: FnMut()> MutEventSubscriber for Watch<F> {
    fn init(&mut self, ops: &mut EventOps) {
        match ops.add(Events::new_raw(
            self.fd,
            EventSet::IN | EventSet::EDGE_TRIGGERED,
        )) {
            // A file, or /dev/null, cannot be watched because it is always ready.
            Err(event_manager::Error::Epoll(error)) if error.errno() == libc::EPERM => {}
            Err(error) => {
                crate::sys::log::warn(format_args!("a device will get no input: {error}"))
            }
            Ok(()) => {}
        }
    }

    fn process(&mut self, _: Events, _: &mut EventOps) {
        (self.handler)();
    }
}
