//! The `completions` command of both programs.

use std::io::{self, Write};

use clap_complete::{generate, shells};

/// Print a script that completes commands and options in your shell
#[derive(Debug, clap::Args)]
#[command(after_help = "Save the script at this path, where NAME is the name of this program:
  bash  ~/.local/share/bash-completion/completions/NAME
  zsh   _NAME, in a directory of $fpath
  fish  ~/.config/fish/completions/NAME.fish")]
pub struct Args {
    /// The shell to generate the script for
    shell: Shell,
}

/// Limited to the common Linux shells, because each generator adds to the agent's binary size.
#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Shell {
    Bash,
    Zsh,
    Fish,
}

/// Writes the script for `program` to standard output.
pub fn run(args: Args, mut program: clap::Command) -> io::Result<()> {
    // Buffered, because the generators panic on a closed pipe.
    let (name, mut script) = (program.get_name().to_owned(), Vec::new());
    match args.shell {
        Shell::Bash => generate(shells::Bash, &mut program, name, &mut script),
        Shell::Zsh => generate(shells::Zsh, &mut program, name, &mut script),
        Shell::Fish => generate(shells::Fish, &mut program, name, &mut script),
    }
    io::stdout().write_all(&script)
}
