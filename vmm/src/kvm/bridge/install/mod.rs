//! `hartbreak bridge install`, `status` and `remove`.

mod settings;

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use aya::programs::links::FdLink;
use aya::programs::{KProbe, RawTracePoint};
use aya::{Ebpf, EbpfLoader};

use super::{Bridge, FOLDER, announcement};
use crate::kvm;
use crate::sys::file_lock::lock_whole;

/// Each program, and what it hooks.
const TRACEPOINTS: [(&str, &str); 2] = [
    ("hartbreak_call", "kvm_exit"),
    ("hartbreak_regs", "kvm_userspace_exit"),
];
const KPROBES: [(&str, &str); 2] = [
    ("hartbreak_pmu", "kvm_riscv_pmu_overflow"),
    ("hartbreak_start", "kvm_riscv_vcpu_timer_reset"),
];

/// A function begins with ftrace's two instructions, on which RISC-V allows no kprobe.
const FTRACE_BYTES: u64 = 8;

const PINS: &str = "/sys/fs/bpf/hartbreak";
const JIT_SWITCH: &str = "/proc/sys/net/core/bpf_jit_enable";
/// Installers and removers take turns by this file, which only root can open.
const TURN: &str = "/run/hartbreak-bridge.lock";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("only root can change the bridge; use sudo")]
    NotRoot,
    #[error(transparent)]
    Kvm(#[from] kvm::Error),
    #[error(
        "the kernel is in lockdown, which forbids the bridge's writes to user memory; boot without lockdown (Secure Boot turns it on)"
    )]
    Lockdown,
    #[error(
        "this kernel has no BPF, or no BPF JIT; use one built with CONFIG_BPF_SYSCALL, CONFIG_BPF_JIT, CONFIG_BPF_EVENTS and CONFIG_KPROBE_EVENTS"
    )]
    NoBpf,
    #[error("/sys/fs/bpf is not a BPF file system; run `mount -t bpf bpf /sys/fs/bpf`")]
    NoBpfFs,
    #[error(
        "cannot read the kernel's BTF at {0} ({1}); use a kernel built with CONFIG_DEBUG_INFO_BTF and CONFIG_DEBUG_INFO_BTF_MODULES"
    )]
    NoBtf(&'static str, String),
    #[error(
        "this kernel lacks the symbol {0}, which the bridge needs; use Linux 6.12 or later with KVM's PMU, or a newer Hartbreak"
    )]
    MissingSymbol(&'static str),
    #[error(
        "the kernel refused the bridge's program for {0}: {1}; it needs CONFIG_BPF_EVENTS and CONFIG_KPROBE_EVENTS, and root's full capabilities"
    )]
    Refused(&'static str, String),
    #[error("running VMs are using the bridge, so it stays as it is; end them first")]
    InUse,
    #[error("cannot change {0:?}: {1}")]
    File(PathBuf, io::Error),
}

fn at<T>(path: impl AsRef<Path>, action: impl FnOnce(&Path) -> io::Result<T>) -> Result<T, Error> {
    action(path.as_ref()).map_err(|error| Error::File(path.as_ref().into(), error))
}

/// Loads and pins this build's programs, in place of any other's. Returns what to tell the user.
pub fn install() -> Result<&'static str, Error> {
    let _turn = take_turn()?;
    if announcement().exists() && pins().all(|pin| pin.exists()) {
        return Ok("The bridge is installed already.");
    }
    check_host()?;
    // Whatever can go wrong in loading does so while the old programs are still in place.
    let mut programs = load(&settings::for_this_kernel()?)?;
    clear()?;
    pin(&mut programs)
        .and_then(|()| announce())
        .inspect_err(|_| drop(clear()))?;
    Ok("The bridge is installed. VMs started from now on offer standard SSE.")
}

pub fn remove() -> Result<&'static str, Error> {
    let _turn = take_turn()?;
    Ok(if clear()? {
        "The bridge is removed."
    } else {
        "The bridge was not installed."
    })
}

/// What to tell the user, and whether a VM would get the bridge.
pub fn status() -> Result<(&'static str, bool), Error> {
    let pins_gone = pins().any(|pin| matches!(pin.try_exists(), Ok(false)));
    let problem = match Bridge::find() {
        Some(_) if pins_gone => {
            "The bridge's programs were unpinned. Run `hartbreak bridge install` as root."
        }
        Some(_) => return Ok(("The bridge is installed.", true)),
        None if announcements().next().is_some() => {
            "Another Hartbreak version's bridge is installed. Run `hartbreak bridge install` as root."
        }
        None => "The bridge is not installed. Run `hartbreak bridge install` as root.",
    };
    Ok((problem, false))
}

fn take_turn() -> Result<File, Error> {
    if !rustix::process::geteuid().is_root() {
        return Err(Error::NotRoot);
    }
    at(TURN, |path| {
        let mut options = File::options();
        let file = options.append(true).create(true).mode(0o600).open(path)?;
        file.lock().map(|()| file)
    })
}

fn check_host() -> Result<(), Error> {
    // Opening the device loads the module.
    kvm::open()?;
    let lockdown = fs::read_to_string("/sys/kernel/security/lockdown");
    if lockdown.is_ok_and(|modes| !modes.contains("[none]")) {
        return Err(Error::Lockdown);
    }
    if !Path::new(JIT_SWITCH).exists() || !Path::new("/sys/fs/bpf").exists() {
        return Err(Error::NoBpf);
    }
    let mounted =
        rustix::fs::statfs("/sys/fs/bpf").is_ok_and(|found| found.f_type == libc::BPF_FS_MAGIC);
    if mounted { Ok(()) } else { Err(Error::NoBpfFs) }
}

/// Has the JIT on while it lives. Debian ships with it off, which makes every event dearer.
struct Jit {
    was: String,
}

impl Jit {
    fn turn_on() -> Result<Option<Self>, Error> {
        let was = at(JIT_SWITCH, |path| fs::read_to_string(path))?;
        let off = was.trim() == "0";
        off.then(|| at(JIT_SWITCH, |path| fs::write(path, "1")).map(|()| Self { was }))
            .transpose()
    }
}

impl Drop for Jit {
    fn drop(&mut self) {
        at(JIT_SWITCH, |path| fs::write(path, &self.was)).unwrap_or_else(crate::sys::log::warn);
    }
}

type AnyError = Box<dyn std::error::Error>;

/// Runs `step` on one program, and blames what it hooks for a failure.
fn with_program<'a, P: 'a, T>(
    programs: &'a mut Ebpf,
    (name, hook): (&str, &'static str),
    step: impl FnOnce(&mut P) -> Result<T, AnyError>,
) -> Result<T, Error>
where
    &'a mut P: TryFrom<&'a mut aya::programs::Program, Error = aya::programs::ProgramError>,
{
    let program = programs
        .program_mut(name)
        .ok_or("it is missing from this build");
    let attempt = || step(program?.try_into()?);
    attempt().map_err(|error| refusal(hook, error.as_ref()))
}

fn refusal(hook: &'static str, error: &(dyn std::error::Error + 'static)) -> Error {
    let causes = std::iter::successors(Some(error), |error| error.source());
    let cause = causes
        .clone()
        .find_map(|error| error.downcast_ref::<io::Error>());
    if cause.is_some_and(|cause| cause.kind() == ErrorKind::NotFound) {
        return Error::MissingSymbol(hook);
    }
    let causes = Vec::from_iter(causes.map(ToString::to_string));
    Error::Refused(hook, causes.join(": "))
}

fn load(fitted: &settings::Fitted) -> Result<Ebpf, Error> {
    let _jit = Jit::turn_on()?;
    let programs = EbpfLoader::new()
        .btf(None)
        .override_global("settings", &fitted.settings[..], true)
        .load(&fitted.object);
    let mut programs = programs.map_err(|error| refusal("KVM", &error))?;
    for tracepoint in TRACEPOINTS {
        with_program(&mut programs, tracepoint, |program: &mut RawTracePoint| {
            Ok(program.load()?)
        })?;
    }
    for kprobe in KPROBES {
        with_program(&mut programs, kprobe, |program: &mut KProbe| {
            Ok(program.load()?)
        })?;
    }
    Ok(programs)
}

/// Attaches the programs. A pinned link keeps each there after we exit.
fn pin(programs: &mut Ebpf) -> Result<(), Error> {
    at(PINS, |path| fs::create_dir(path))?;
    let pin = |link: FdLink, name| -> Result<(), AnyError> {
        Ok(link.pin(Path::new(PINS).join(name)).map(drop)?)
    };
    for tracepoint @ (name, hook) in TRACEPOINTS {
        with_program(programs, tracepoint, |program: &mut RawTracePoint| {
            let link = program.attach(hook)?;
            pin(program.take_link(link)?.into(), name)
        })?;
    }
    for kprobe @ (name, function) in KPROBES {
        with_program(programs, kprobe, |program: &mut KProbe| {
            let link = program.attach(function, FTRACE_BYTES)?;
            pin(program.take_link(link)?.try_into()?, name)
        })?;
    }
    Ok(())
}

fn pins() -> impl Iterator<Item = PathBuf> {
    let programs = TRACEPOINTS.into_iter().chain(KPROBES);
    programs.map(|(name, _)| Path::new(PINS).join(name))
}

/// Leaves the file that VMs look for, readable whatever root's umask is.
fn announce() -> Result<(), Error> {
    at(FOLDER, |path| {
        fs::create_dir_all(path)
            .and_then(|()| fs::set_permissions(path, Permissions::from_mode(0o755)))
    })?;
    let mut options = File::options();
    options.write(true).create_new(true).mode(0o644);
    let permissions = Permissions::from_mode(0o644);
    at(announcement(), |path| {
        options.open(path)?.set_permissions(permissions)
    })
}

/// The files that this or any other version has left for VMs.
fn announcements() -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(FOLDER).into_iter().flatten();
    entries.flatten().map(|entry| entry.path())
}

/// Takes out whatever version is installed, unless a VM uses it. Tells whether there was one.
fn clear() -> Result<bool, Error> {
    for path in announcements() {
        let file = at(&path, |path| File::options().write(true).open(path))?;
        if !at(&path, |_| lock_whole(&file, false))? {
            return Err(Error::InUse);
        }
        at(&path, |path| fs::remove_file(path))?;
    }
    at(PINS, |path| match fs::remove_dir_all(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        removed => removed.map(|()| true),
    })
}
