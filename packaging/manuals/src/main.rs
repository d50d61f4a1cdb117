//! `manuals SHARE` writes man pages and shell completions under the folder `SHARE`.
//!
//! It is a program of its own, so that users get no generator and xtask need not build the VMM.

use std::path::PathBuf;
use std::{env, fs};

use clap::CommandFactory;
use clap_complete::Shell;

const COMPLETIONS: [(Shell, &str, &str); 3] = [
    (Shell::Bash, "bash-completion/completions", "hartbreak"),
    (Shell::Fish, "fish/vendor_completions.d", "hartbreak.fish"),
    (Shell::Zsh, "zsh/vendor-completions", "_hartbreak"),
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let share = PathBuf::from(env::args_os().nth(1).ok_or("usage: manuals SHARE")?);
    let folder = |name| fs::create_dir_all(share.join(name)).map(|()| share.join(name));
    let mut command = vmm::cli::Command::command().disable_help_subcommand(true);
    // Subcommands are deferred, and have no options until they are built.
    command.build();
    for (shell, name, file) in COMPLETIONS {
        let mut file = fs::File::create(folder(name)?.join(file))?;
        clap_complete::generate(shell, &mut command, "hartbreak", &mut file);
    }
    Ok(clap_mangen::generate_to(command, folder("man/man1")?)?)
}
