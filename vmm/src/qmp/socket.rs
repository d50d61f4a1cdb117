//! A listening socket that is its owner's alone, and the file that names it.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::Mode;
use rustix::process::umask;

use super::janitor::Janitor;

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
    _janitor: Janitor,
    pub listener: UnixListener,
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
        let _janitor = Janitor::new(path).map_err(failed)?;
        Ok(Self { _janitor, listener })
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
