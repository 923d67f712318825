//! The help, completions, settings output and usage errors of both programs.

use std::fs;
use std::process::Command;

use crate::harness::{coordinator_command, program_command, run_failing, run_ok};

fn read_stdout(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
    String::from_utf8_lossy(&output.stdout).into_owned()
}

#[test]
fn every_command_has_examples_and_completion() {
    for name in ["coordinator", "device-agent"] {
        let version = format!("{name} {}\n", env!("CARGO_PKG_VERSION"));
        assert_eq!(read_stdout(program_command(name).arg("--version")), version);
        let help = read_stdout(program_command(name).arg("--help"));
        let command_lines = help.lines().skip_while(|&line| line != "Commands:").skip(1);
        let commands = command_lines
            .take_while(|line| !line.is_empty())
            .filter_map(|line| line.strip_prefix("  ")?.split(' ').next())
            .filter(|command| !["", "completions", "help"].contains(command));
        let commands = Vec::from_iter(commands);
        assert!(commands.contains(&"settings"), "{help}");

        let script = read_stdout(program_command(name).args(["completions", "bash"]));
        let completion_script = format!(
            "{script}\nCOMP_WORDS=({name} ''); COMP_CWORD=1
            $(complete -p {name} | awk '{{print $(NF-1)}}') {name} '' {name}; echo ${{COMPREPLY[@]}}"
        );
        let completions = read_stdout(Command::new("bash").args(["-c", &completion_script]));
        for command in commands {
            let help = read_stdout(program_command(name).args([command, "--help"]));
            assert!(help.contains(&format!("\n  {name} {command}")), "{help}");
            assert!(completions.split_whitespace().any(|word| word == command), "{completions}");
        }
    }
}

#[test]
fn printed_settings_hide_secrets_and_round_trip() {
    let directory = tempfile::tempdir().unwrap();
    run_ok(directory.path(), "init site");
    run_ok(directory.path(), "enroll site desk --host localhost --out desk");
    let token = fs::read_to_string(directory.path().join("desk/token")).unwrap();
    for (name, file, table, variable) in [
        ("coordinator", "site/coordinator.toml", "reference", "COORDINATOR_STORAGE__MEGABYTES"),
        ("device-agent", "desk/agent.toml", "source", "DEVICE_AGENT_STORAGE__MEGABYTES"),
    ] {
        let file = directory.path().join(file);
        let commands = [("co", "meter --password hunter2"), ("nox", r#"KEY="a hunter2" meter"#)];
        let source = String::from_iter(commands.map(|(field, command)| {
            format!("[[{table}]]\ncommand = '{command}'\nfields = ['{field}']\n")
        }));
        fs::write(&file, fs::read_to_string(&file).unwrap() + &source).unwrap();
        let mut settings = program_command(name);
        settings.arg("settings").arg(file.parent().unwrap()).env(variable, "77");

        let printed = read_stdout(&mut settings);
        assert!(
            printed.starts_with(&format!("# storage.megabytes is set by {variable}")),
            "{printed}"
        );
        assert!(printed.contains("megabytes = 77") && printed.contains("speed = 1.0"), "{printed}");
        assert!(!printed.contains("hunter2") && !printed.contains(token.trim()), "{printed}");
        fs::write(&file, &printed).unwrap();
        assert_eq!(read_stdout(&mut settings), printed);
    }
}

#[test]
fn reenrolment_requires_revoke_and_preserves_agent_settings() {
    let directory = tempfile::tempdir().unwrap();
    let (directory, enroll) = (directory.path(), "enroll site desk --host localhost --out desk");
    let read_file = |file| fs::read_to_string(directory.join("desk").join(file)).unwrap();
    run_ok(directory, "init site");
    run_ok(directory, enroll);
    fs::write(directory.join("desk/agent.toml"), "# mine").unwrap();
    let token = read_file("token");
    assert!(run_failing(directory, enroll).contains("coordinator revoke"));
    assert_eq!(read_file("token"), token);

    run_ok(directory, "revoke site desk");
    assert!(run_ok(directory, enroll).contains("agent.toml is unchanged"));
    assert!(read_file("token") != token && read_file("agent.toml") == "# mine");
}

#[test]
fn table_options_require_data() {
    let directory = tempfile::tempdir().unwrap();
    for command in ["init site", "simulate", "demo"] {
        let error = run_failing(directory.path(), &format!("{command} --label state"));
        assert!(error.contains("give --data FILE too"), "{command}: {error}");
    }
}

#[test]
fn status_ignores_broken_pipe() {
    let directory = tempfile::tempdir().unwrap();
    run_ok(directory.path(), "init site");
    let (_, closed_pipe) = std::io::pipe().unwrap();
    assert_eq!(
        read_stdout(coordinator_command(directory.path(), "status site").stdout(closed_pipe)),
        ""
    );
}

#[test]
#[ignore = "needs root"]
fn root_is_refused_on_another_users_site() {
    let directory = tempfile::tempdir().unwrap();
    run_ok(directory.path(), "init site");
    std::os::unix::fs::chown(directory.path().join("site"), Some(65_534), None).unwrap();
    assert!(run_failing(directory.path(), "enroll site desk").contains("as the directory's owner"));
    assert!(!directory.path().join("site/enrolled").exists());
}
