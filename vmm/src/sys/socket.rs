//! A listening socket that is its owner's alone, and the file that names it.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::Mode;
use rustix::process::umask;
use vmm_sys_util::eventfd::EventFd;
use vmm_sys_util::timerfd::TimerFd;

use super::unlink_helper::UnlinkHelper;
use crate::sys::sync::poll;

/// How long a client waits for the next try after `accept` has failed.
const RETRY: Duration = Duration::from_millis(100);

#[derive(Debug, thiserror::Error)]
pub enum BindError {
    #[error(
        "the socket {0:?} is in use by a running program; end that one, or choose another path"
    )]
    InUse(PathBuf),
    #[error("the path {0:?} is in use by a file that is not a socket; choose another path")]
    NotASocket(PathBuf),
    #[error("cannot listen on {0:?}: {1}; choose a short path in a folder that you may write")]
    Io(PathBuf, io::Error),
}

/// A nonblocking listener. Its file goes away with it.
#[derive(Debug)]
pub struct Socket {
    /// First, so that the file goes while it is still ours.
    _unlink_helper: UnlinkHelper,
    listener: UnixListener,
    /// Given up for a moment, to tell a client that no descriptor is left.
    spare: Option<EventFd>,
    /// Expires when a client that is still waiting should be tried again.
    retry: TimerFd,
}

impl Socket {
    /// Listens at `path`, in place of a dead program's socket if need be. Call it before any
    /// thread creates files, as it changes the umask for a moment.
    pub fn bind(path: &Path) -> Result<Self, BindError> {
        let failed = |error| BindError::Io(path.to_owned(), error);
        // Between bind and listen a live socket looks dead, so those who start take turns. A folder
        // that we may not list cannot be locked, and is still a fair place for a socket.
        let folder = File::open(Path::new(".").join(path).with_file_name("."));
        let _turn = folder.inspect(take_turn);
        if let Ok(found) = fs::symlink_metadata(path) {
            if !found.file_type().is_socket() {
                return Err(BindError::NotASocket(path.to_owned()));
            }
            match UnixStream::connect(path) {
                Ok(_) => return Err(BindError::InUse(path.to_owned())),
                Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                    fs::remove_file(path).map_err(failed)?;
                }
                Err(error) => return Err(failed(error)),
            }
        }
        let usual = umask(Mode::from(0o177));
        let listener = UnixListener::bind(path);
        umask(usual);
        let listener = listener.map_err(failed)?;
        listener.set_nonblocking(true).map_err(failed)?;
        let _unlink_helper = UnlinkHelper::new(path).map_err(failed)?;
        Ok(Self {
            _unlink_helper,
            listener,
            spare: Some(EventFd::new(libc::EFD_CLOEXEC).map_err(failed)?),
            retry: TimerFd::new().map_err(|error| failed(error.into()))?,
        })
    }

    /// Watch both for edges, and call [`Socket::accept`] at each. A listener stays readable while
    /// `accept` fails, so watching its level would spin.
    pub fn descriptors(&self) -> [RawFd; 2] {
        [self.listener.as_raw_fd(), self.retry.as_raw_fd()]
    }

    /// The next client's nonblocking stream. A client for which there is no descriptor is lent to
    /// `refuse` with the reason; if even that fails, it waits and is tried again.
    pub fn accept(&mut self, refuse: impl FnOnce(UnixStream, String)) -> Option<UnixStream> {
        let is_waiting =
            |listener: &UnixListener| poll(listener.as_fd(), rustix::event::PollFlags::IN, false);
        let accept = |listener: &UnixListener| {
            let (stream, _) = listener.accept()?;
            stream.set_nonblocking(true).map(|()| stream)
        };
        if !is_waiting(&self.listener) {
            return None;
        }
        let (accepted, mut delay) = (accept(&self.listener), Duration::from_nanos(1));
        if let Err(error) = &accepted {
            self.spare = None;
            match accept(&self.listener) {
                Ok(stream) => refuse(
                    stream,
                    format!("{error} in the VM; close a client, or raise its `ulimit -n`"),
                ),
                Err(_) => delay = RETRY,
            }
        }
        self.spare = (self.spare.take()).or_else(|| EventFd::new(libc::EFD_CLOEXEC).ok());
        if is_waiting(&self.listener) {
            // It fails only for a time that is out of range.
            let _ = self.retry.reset(delay, None);
        }
        accepted.ok()
    }
}

/// Locks a folder, unless that takes seconds: any user can lock `/tmp` and never let go.
fn take_turn(folder: &File) {
    for _ in 0..2000 {
        let Err(TryLockError::WouldBlock) = folder.try_lock() else {
            return;
        };
        std::thread::sleep(Duration::from_millis(1));
    }
}
