//! Where RISC-V programs run: this machine if it has RISC-V KVM, or else an emulated one.
//!
//! A job is a shell script. It and its results travel through a shared folder, which loses nothing.

mod debian;
mod machine;
pub mod parts;

use std::env;
use std::fmt::Write as _;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use clap::{ArgAction, Args};
use tempfile::TempDir;

pub use self::machine::{Machine, Profile};
use self::parts::{Emulator, Kernel};
use crate::process::{Run, quote};
use crate::stage::{Stage, scratch};
use crate::toolchain::workspace;
use crate::{cache, system};

/// Whether this machine can run Hartbreak itself.
pub fn is_native() -> bool {
    cfg!(target_arch = "riscv64") && Path::new("/dev/kvm").exists()
}

/// A machine with Linux and KVM on it.
#[derive(Args, Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Host {
    #[command(flatten)]
    pub machine: Machine,
    /// The host's Linux
    #[arg(long, value_enum, default_value_t)]
    pub kernel: Kernel,
    /// The Linux that tests take as their guest.
    #[arg(skip)]
    pub guest: Kernel,
    /// Leave the bridge out of an emulated host
    #[arg(long = "no-bridge", action = ArgAction::SetFalse)]
    pub bridge: bool,
}

/// Something to run on a host, as root, in the current folder.
pub struct Job<'a> {
    /// The script, for `sh`.
    pub script: String,
    /// What it finds in `$HARTBREAK_FILES`.
    pub stage: &'a Stage,
    /// Which of the stage's `tests` it runs. The others are not worth copying to an emulated host.
    pub tests: &'a [&'a str],
    /// Folders to share besides the current one and the workspace.
    pub shares: &'a [PathBuf],
    /// Whether it gets our terminal in place of pipes.
    pub terminal: bool,
    /// How long it may print nothing, by the real clock, before it counts as hung.
    pub patience: Option<Duration>,
}

impl Job<'_> {
    /// Runs `command`, and passes on what the job writes to the files in `dir`.
    fn follow(
        &self,
        mut command: Command,
        dir: &Path,
        stdout: &mut dyn Write,
    ) -> Result<ExitStatus> {
        if !self.terminal {
            command.stdin(Stdio::null());
        }
        let mut child = command.spawn().context("cannot start the host")?;
        let (mut out, mut err) = (
            File::open(dir.join("stdout"))?,
            File::open(dir.join("stderr"))?,
        );
        let mut heard = Instant::now();
        loop {
            let exit = child.try_wait()?;
            if io::copy(&mut out, stdout)? + io::copy(&mut err, &mut io::stderr())? > 0 {
                stdout.flush()?;
                heard = Instant::now();
            }
            if let Some(exit) = exit {
                return Ok(exit);
            }
            if self.patience.is_some_and(|limit| heard.elapsed() > limit) {
                eprintln!("xtask: ending a job that has hung");
                child.kill()?;
            }
            thread::sleep(Duration::from_millis(20));
        }
    }
}

impl Host {
    /// Whether this machine stands in for it.
    pub fn runs_natively(&self) -> bool {
        is_native() && self.machine == Machine::default() && self.kernel == Kernel::default()
    }

    /// A few words for reports.
    pub fn label(&self) -> String {
        let mut label = self.profile().to_owned();
        if self.kernel == Kernel::Unstable {
            label += ", Linux 7";
        }
        if self.guest == Kernel::Unstable {
            label += ", guest 7";
        }
        if self.machine.counted {
            label += ", counted";
        }
        if let Some(cpus) = self.machine.cpus {
            label += &format!(", {cpus} CPU");
        }
        if self.bridge {
            label += ", bridged";
        }
        label
    }

    fn profile(&self) -> &'static str {
        if self.runs_natively() {
            "native"
        } else {
            self.machine.profile.name()
        }
    }

    /// Sets up now all that [`Self::run`] would set up on first use.
    pub fn prepare(&self) -> Result<()> {
        if !self.runs_natively() {
            Emulator::get()?;
            self.kernel.initramfs()?;
        }
        self.environment().map(drop)
    }

    /// Says so if it is emulated.
    pub fn announce(&self) {
        if !self.runs_natively() {
            eprintln!("xtask: on an emulated RISC-V host ({})", self.label());
        }
    }

    /// Put before a command in a job, runs it as a user whose only privilege is `/dev/kvm`.
    pub fn as_user(&self) -> Result<String> {
        let group = match self.runs_natively() {
            true if !system::is_root() => return Ok(String::new()),
            true => Command::new("stat").args(["-c%g", "/dev/kvm"]).read()?,
            false => "kvm".into(),
        };
        let group = group.trim();
        Ok(format!(
            "setpriv --reuid=1000 --regid=1000 --groups={group} env HOME=/tmp"
        ))
    }

    /// Like [`Self::run`], but on this machine, whatever it is.
    pub fn run_here(&self, job: &Job, stdout: &mut dyn Write) -> Result<u8> {
        let dir = self.write(job)?;
        let mut shell = Command::new("sh");
        shell.arg(dir.path().join("script"));
        shell.env("HARTBREAK_FILES", job.stage.path());
        if !job.terminal {
            let append = |name| File::options().append(true).open(dir.path().join(name));
            shell.stdout(append("stdout")?).stderr(append("stderr")?);
        }
        let exit = job.follow(shell, dir.path(), stdout)?;
        Ok(exit.code().map_or(Ok(1), u8::try_from)?)
    }

    /// The folder through which `job` and its output travel.
    fn write(&self, job: &Job) -> Result<TempDir> {
        let dir = scratch("job")?;
        fs::write(dir.path().join("script"), self.environment()? + &job.script)?;
        File::create(dir.path().join("stdout"))?;
        File::create(dir.path().join("stderr"))?;
        Ok(dir)
    }

    /// Runs `job` to its end, copies its output to `stdout` as it comes, and returns its status.
    pub fn run(&self, job: &Job, stdout: &mut dyn Write) -> Result<u8> {
        if self.runs_natively() {
            system::install(parts::PACKAGES)?;
            return self.run_here(job, stdout);
        }
        let dir = self.write(job)?;
        let file = |name| dir.path().join(name);
        let exit = job.follow(self.emulator(job, dir.path())?, dir.path(), stdout)?;
        let Ok(status) = fs::read_to_string(file("status")) else {
            let console = fs::read(file("console")).unwrap_or_default();
            let console = String::from_utf8_lossy(&console);
            let lines: Vec<_> = console.lines().collect();
            let tail = lines[lines.len().saturating_sub(50)..].join("\n");
            bail!("the emulated host stopped early ({exit}). Its console ended with:\n{tail}");
        };
        Ok(status.trim().parse()?)
    }

    /// The lines that tell a job where it runs and where things are.
    fn environment(&self) -> Result<String> {
        let profile = self.profile();
        Ok(format!(
            "export PATH=\"$HARTBREAK_FILES/bin:$PATH\" PYTHONPATH={} HARTBREAK_PROFILE={profile} \
             HARTBREAK_COUNTED={} HARTBREAK_BRIDGED={} HARTBREAK_LINUX={} HARTBREAK_DEBIAN={} \
             HARTBREAK_U_BOOT={}\n",
            quote(parts::python_path()?)?,
            u8::from(self.machine.counted),
            u8::from(self.bridge),
            quote(self.guest.files()?)?,
            quote(parts::root()?)?,
            quote(parts::u_boot()?)?,
        ))
    }

    /// The emulator's command for `job`, with the `setup` script that `init.sh` reads from `dir`.
    fn emulator(&self, job: &Job, dir: &Path) -> Result<Command> {
        let kernel = self.kernel.files()?;
        let firmware = Emulator::get()?.firmware();
        let mut qemu = self.machine.command(&firmware, &kernel.join("Image"))?;
        qemu.arg("-initrd").arg(self.kernel.initramfs()?);
        qemu.args(["-append", KERNEL_COMMAND_LINE]);
        qemu.arg("-serial");
        qemu.arg(format!("file:{}", dir.join("console").display()));
        if job.terminal {
            File::create(dir.join("terminal"))?;
            qemu.args(["-chardev", "stdio,id=terminal,signal=off"]);
            qemu.args(["-device", "virtio-serial-pci"]);
            qemu.args(["-device", "virtconsole,chardev=terminal"]);
        }
        let mut export = |tag: &str, folder: &Path, options: &str| {
            let path = folder.display().to_string().replace(',', ",,");
            qemu.arg("-virtfs").arg(format!(
                "local,path={path},mount_tag={tag},security_model=none,multidevs=remap{options}"
            ));
        };
        export("job", dir, "");

        let mut setup = String::new();
        let current = env::current_dir()?;
        for (index, folder) in shared_folders(&current, job.shares)?.iter().enumerate() {
            export(&format!("share{index}"), folder, "");
            writeln!(setup, "share share{index} {} cache=mmap", quote(folder)?)?;
        }
        export("cache", &cache::root()?, ",readonly=on");
        export("stage", job.stage.path(), ",readonly=on");
        write!(
            setup,
            "share cache {} ro,cache=loose
            mount --bind {}/usr /usr
            mount --bind {}/lib/modules /usr/lib/modules
            share stage /run/stage ro,cache=loose
            mkdir -p /opt/hartbreak/tests
            find /run/stage -mindepth 1 -maxdepth 1 ! -name tests ! -name dist \\
                -exec cp -R {{}} /opt/hartbreak ';'
            ln -s /run/stage/dist /opt/hartbreak
            export HARTBREAK_FILES=/opt/hartbreak TERM={}
            cd {}\n",
            quote(cache::root()?)?,
            quote(parts::root()?)?,
            quote(kernel)?,
            quote(env::var_os("TERM").unwrap_or("linux".into()))?,
            quote(current)?,
        )?;
        for test in job.tests {
            writeln!(setup, "cp /run/stage/tests/{test} /opt/hartbreak/tests")?;
        }
        if self.bridge {
            setup += "/opt/hartbreak/bin/hartbreak bridge install\n";
        }
        fs::write(dir.join("setup"), setup)?;
        Ok(qemu)
    }
}

const KERNEL_COMMAND_LINE: &str = "console=ttyS0 quiet panic=-1 cryptomgr.notests";

/// The folders that the host sees at their own paths, none of them inside another.
fn shared_folders(current: &Path, others: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut folders = vec![current.to_owned(), workspace().to_owned()];
    for folder in others {
        let path = folder.canonicalize();
        folders.push(path.with_context(|| format!("cannot share {}", folder.display()))?);
    }
    folders.sort();
    folders.dedup_by(|inner, outer| inner.starts_with(outer));
    for folder in &folders {
        let hides = |own: &&str| Path::new(own).starts_with(folder);
        if ["/tmp", "/opt", "/run", "/dev", "/etc"].iter().any(hides) || folder.starts_with("/usr")
        {
            let folder = folder.display();
            bail!("sharing {folder} would hide the host's own; use a folder of your own");
        }
    }
    Ok(folders)
}
