//! A pseudo-terminal with the binary on it, and an emulator that shows what a user would see.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::FromRawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use crate::{Running, eventually};

const ROWS: u16 = 60;
pub const COLUMNS: u16 = 80;

pub struct Terminal {
    keyboard: File,
    emulator: Arc<Mutex<vt100::Parser>>,
    pub running: Running,
}

impl Terminal {
    pub fn start(mut command: Command) -> Self {
        let mut size = libc::winsize { ws_row: ROWS, ws_col: COLUMNS, ws_xpixel: 0, ws_ypixel: 0 };
        let (mut outer, mut inner) = (0, 0);
        // SAFETY: `openpty` gives two new descriptors, and the closure makes only calls that are safe after a fork.
        let (keyboard, inner) = unsafe {
            assert_eq!(libc::openpty(&mut outer, &mut inner, null_mut(), null_mut(), &raw mut size), 0);
            libc::fcntl(outer, libc::F_SETFD, libc::FD_CLOEXEC);
            libc::fcntl(inner, libc::F_SETFD, libc::FD_CLOEXEC);
            command.pre_exec(|| {
                libc::setsid();
                libc::ioctl(0, libc::TIOCSCTTY as _, 0);
                Ok(())
            });
            (File::from_raw_fd(outer), File::from_raw_fd(inner))
        };
        command.stdin(inner.try_clone().unwrap()).stdout(inner.try_clone().unwrap()).stderr(inner);
        let running = Running(Some(command.spawn().unwrap()));
        let emulator = Arc::new(Mutex::new(vt100::Parser::new(ROWS, COLUMNS, 0)));
        let (mut display, shared) = (keyboard.try_clone().unwrap(), emulator.clone());
        std::thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(length @ 1..) = display.read(&mut bytes) {
                shared.lock().unwrap().process(&bytes[..length]);
            }
        });
        Self { keyboard, emulator, running }
    }

    pub fn press(&mut self, keys: &str) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
    }

    /// Waits for the screen to pass `check`, and returns it.
    #[track_caller]
    pub fn see_that(&self, check: impl Fn(&str) -> bool) -> String {
        eventually(|| {
            let screen = self.emulator.lock().unwrap().screen().contents();
            if check(&screen) { Ok(screen) } else { Err(screen) }
        })
    }

    #[track_caller]
    pub fn see(&self, text: &str) -> String {
        self.see_that(|screen| screen.contains(text))
    }

    /// Waits for an empty prompt.
    #[track_caller]
    pub fn prompt(&self) -> String {
        self.see_that(|screen| {
            screen.trim_end().rsplit('\n').next().is_some_and(|line| ["tailrace>", "tailrace*>"].contains(&line))
        })
    }

    /// Clears the screen at the next prompt, and enters `line`.
    #[track_caller]
    pub fn send(&mut self, line: &str) {
        self.prompt();
        self.press(&format!("\x0c{line}"));
        self.see_that(|screen| {
            screen.replace('\n', "").split_once("> ").is_some_and(|(_, typed)| typed.trim_end() == line)
        });
        self.press("\r");
    }

    /// Enters `line`, and returns the screen at the prompt after it.
    #[track_caller]
    pub fn enter(&mut self, line: &str) -> String {
        self.send(line);
        self.prompt()
    }

    pub fn has_color(&self) -> bool {
        let emulator = self.emulator.lock().unwrap();
        let mut cells = (0..ROWS).flat_map(|row| (0..COLUMNS).map(move |column| (row, column)));
        cells.any(|(row, column)| emulator.screen().cell(row, column).unwrap().fgcolor() != vt100::Color::Default)
    }

    pub fn is_raw(&self) -> bool {
        use std::os::fd::AsRawFd;
        // SAFETY: all zeros is a valid `termios`, and the call only fills it in.
        unsafe {
            let mut settings: libc::termios = std::mem::zeroed();
            assert_eq!(libc::tcgetattr(self.keyboard.as_raw_fd(), &mut settings), 0);
            settings.c_lflag & libc::ICANON == 0
        }
    }

    pub fn exit_status(&mut self) -> Option<i32> {
        eventually(|| self.running.child().try_wait().unwrap().ok_or_else(|| "it still runs".into())).code()
    }
}
