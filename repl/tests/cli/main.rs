//! Tests of the `tailrace` binary, run as a user runs it.

mod formats;
mod jobs;
mod published;
mod replay;
mod shell;
mod terminal;

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use tempfile::TempDir;

/// A stream over `in/*.csv`, whose rows are a key, a time in seconds and a value.
const STREAM: &str = "CREATE STREAM s (k TEXT, t BIGINT, v BIGINT, ts AS to_timestamp_seconds(t), \
    WATERMARK FOR ts AS ts) WITH (path = 'in/', format = 'csv');";

/// A folder to run commands in.
struct Folder(TempDir);

/// How a command ended.
#[derive(Debug)]
struct Ended {
    status: Option<i32>,
    out: String,
    err: String,
}

/// A command that is killed if the test ends first.
struct Running(Option<Child>);

impl Folder {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Writes a file so that it appears whole.
    fn write(&self, name: &str, text: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(".new"), text).unwrap();
        fs::rename(self.path(".new"), self.path(name)).unwrap();
    }

    /// Adds a file to [`STREAM`].
    fn add_rows(&self, name: &str, rows: &str) {
        self.write(&format!("in/{name}.csv"), &format!("k,t,v\n{}\n", rows.replace(' ', "\n")));
    }

    fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tailrace"));
        command.args(args).current_dir(self.0.path()).env_remove("NO_COLOR").env_remove("TAILRACE_LOG");
        command.env("TERM", "xterm").env("TAILRACE_HISTORY", self.path("history"));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    fn start(&self, args: &[&str]) -> Running {
        Running(Some(self.command(args).spawn().unwrap()))
    }

    fn run(&self, args: &[&str]) -> Ended {
        self.start(args).end()
    }

    fn pipe(&self, args: &[&str], input: &str) -> Ended {
        let mut running = self.start(args);
        running.child().stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        running.end()
    }

    /// The output of a command that must succeed.
    fn output(&self, args: &[&str]) -> String {
        let ended = self.run(args);
        assert_eq!(ended.status, Some(0), "{ended:?}");
        ended.out
    }
}

impl Running {
    fn child(&mut self) -> &mut Child {
        self.0.as_mut().unwrap()
    }

    fn signal(&mut self, signal: i32) {
        // SAFETY: the process is this test's child, and has not been waited for.
        assert_eq!(unsafe { libc::kill(self.child().id() as i32, signal) }, 0);
    }

    fn end(mut self) -> Ended {
        let output = self.0.take().unwrap().wait_with_output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Ended { status: output.status.code(), out: text(output.stdout), err: text(output.stderr) }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(mut child) = self.0.take() {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

/// Waits for `check` to pass. Its error describes what it saw instead.
#[track_caller]
fn eventually<T>(mut check: impl FnMut() -> Result<T, String>) -> T {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        match check() {
            Ok(value) => return value,
            Err(seen) => assert!(Instant::now() < deadline, "gave up waiting:\n{seen}"),
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}
