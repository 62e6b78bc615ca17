//! The shell, on a terminal.

use unicode_width::UnicodeWidthStr;

use crate::terminal::{COLUMNS, Terminal};
use crate::{Folder, STREAM};

const WINDOWS: &str = "SELECT window_start, sum(v) AS total FROM s WINDOW TUMBLING (SIZE 10 SECONDS)";

fn shell(folder: &Folder) -> Terminal {
    Terminal::start(folder.command(&[]))
}

#[test]
fn entries_span_lines_and_outlive_the_shell() {
    let folder = Folder::new();
    let mut terminal = shell(&folder);
    terminal.send("SELECT 40");
    terminal.press("+ 2 AS answer;\r");
    terminal.see("│     42 │");
    assert!(terminal.enter("SELECT nope;").contains("^^^^"));
    assert!(terminal.has_color());
    terminal.send("\\q");
    assert_eq!(terminal.exit_status(), Some(0));

    let mut terminal = shell(&folder);
    terminal.prompt();
    terminal.press("\x12answer");
    terminal.see("+ 2 AS answer;");
    terminal.press("\x03");
    terminal.prompt();
    terminal.press("\x04");
    assert_eq!(terminal.exit_status(), Some(0));
}

#[test]
fn what_is_typed_ahead_is_kept() {
    let folder = Folder::new();
    let mut terminal = shell(&folder);
    terminal.prompt();
    terminal.press("SELECT 1;\rSELECT 6 * 7 AS answer;\r");
    terminal.see("42");
}

#[test]
fn no_color_is_respected() {
    let folder = Folder::new();
    let mut command = folder.command(&[]);
    command.env("NO_COLOR", "1");
    let mut terminal = Terminal::start(command);
    assert!(terminal.enter("SELECT nope;").contains("error:"));
    assert!(!terminal.has_color());
}

#[test]
fn tab_completes() {
    let folder = Folder::new();
    folder.write("my data/readings.csv", "a\n1\n");
    let mut terminal = shell(&folder);
    terminal.enter("CREATE STREAM payments (amount_due INT);");
    for (typed, completed) in [
        ("FROM s WINDOW TUMB", "TUMBLING"),
        ("from paym", "from payments"),
        ("FROM payments WHERE amou", "amount_due"),
        ("FROM payments CALL dedu", "deduplicate"),
        ("FROM 'my data/rea", "'my data/readings.csv"),
        (".sch", ".schema"),
    ] {
        terminal.prompt();
        terminal.press(&format!("{typed}\t"));
        terminal.see(completed);
        terminal.press("\x15");
    }
}

#[test]
fn tables_fit_the_terminal() {
    let folder = Folder::new();
    let mut terminal = shell(&folder);
    let screen = terminal.enter("SELECT value, repeat('語', 99) AS wide FROM range(1000) ORDER BY 1;");
    assert!(
        screen.contains("1,000 rows (40 shown)") && screen.contains("│   999 │") && screen.contains('…'),
        "{screen}"
    );
    assert!(screen.lines().all(|line| line.width() <= COLUMNS.into()), "{screen}");

    let columns: Vec<_> = (0..30).map(|column| format!("{column} c{column}")).collect();
    let screen = terminal.enter(&format!("SELECT {};", columns.join(",")));
    assert!(screen.contains("│ c29 │") && screen.contains("30 columns ("), "{screen}");
}

#[test]
fn control_characters_are_shown_as_escapes() {
    let folder = Folder::new();
    let mut terminal = shell(&folder);
    for (mode, shown) in [("table", r"\u{1b}[2J\u{9b}"), ("csv", r"\u{1b}[2J\u{9b}"), ("json", r"\u001b[2J\u009b")] {
        terminal.enter(&format!(".mode {mode}"));
        assert!(terminal.enter("SELECT chr(27) || '[2J' || chr(155) AS a;").contains(shown), "{mode}");
    }
    assert!(terminal.enter("SELECT (chr(27) || '[2J')::INT;").contains(r"\u{1b}[2J"));
}

#[test]
fn changes_update_in_place_until_interrupted() {
    let folder = Folder::new();
    folder.add_rows("1", "a,1,100 b,2,5");
    let mut terminal = shell(&folder);
    terminal.enter(STREAM);
    terminal.enter("CREATE MATERIALIZED VIEW m AS SELECT count(*) * 111 AS n FROM s;");
    terminal.send("SELECT k, sum(v) AS total FROM s GROUP BY k ORDER BY total DESC LIMIT 5 EMIT CHANGES;");
    terminal.see("│ a │   100 │\n│ b │     5 │");
    folder.add_rows("2", "b,3,200");
    let screen =
        terminal.see_that(|screen| screen.contains("│ b │   205 │\n│ a │   100 │") && screen.contains("0 late"));
    assert!(!screen.contains("  5 │") && screen.contains("rows/s") && screen.contains("watermark"), "{screen}");
    terminal.press("\x03");
    assert_eq!(terminal.prompt().matches("205").count(), 1);

    folder.add_rows("3", "c,4,1");
    terminal.send("FROM m EMIT CHANGES;");
    terminal.see("444");
}

#[test]
fn a_silent_query_says_what_it_waits_for() {
    let folder = Folder::new();
    folder.add_rows("1", "a,1,700 a,2,77");
    let mut terminal = shell(&folder);
    terminal.enter(STREAM);
    terminal.send(&format!("{WINDOWS} EMIT FINAL;"));
    let screen = terminal.see("2 rows read and no result yet: waiting for s");
    assert!(screen.contains("1970-01-01T00:00:02Z") && screen.contains("1970-01-01T00:00:10Z"), "{screen}");
    folder.add_rows("2", "a,11,1");
    terminal.see_that(|screen| screen.contains("777") && !screen.contains("no result yet"));
}

#[test]
fn commands() {
    let folder = Folder::new();
    folder.add_rows("1", "a,1,10 a,11,30 a,21,20");
    folder.write("setup.sql", STREAM);
    let mut terminal = shell(&folder);
    terminal.enter(".read setup.sql");
    assert!(terminal.enter(".help").contains(".timer"));
    assert!(terminal.enter("\\d").contains("│ s    │ stream │"));
    assert!(terminal.enter("\\d s").contains("│ ts "));
    assert!(terminal.enter(".schema").contains("CREATE STREAM s"));
    assert!(terminal.enter(".mod csv").contains("did you mean .mode?"));
    assert!(terminal.enter("BEGIN;").contains("tailrace*>"));
    terminal.enter("ROLLBACK;");

    terminal.enter(".chart");
    let screen = terminal.enter(&format!("{WINDOWS};"));
    assert!(["30 ┤", "10 ┤", "● total", "1970-01-01 00:00:20"].iter().all(|part| screen.contains(part)), "{screen}");

    for line in [".mode csv", ".timer on", ".output out.csv"] {
        terminal.enter(line);
    }
    assert!(terminal.enter("SELECT 1 AS one;").contains("time: "));
    assert_eq!(std::fs::read_to_string(folder.path("out.csv")).unwrap(), "one\n1\n");
}

#[test]
fn termination_at_the_prompt_restores_the_terminal() {
    let folder = Folder::new();
    let mut terminal = shell(&folder);
    terminal.prompt();
    assert!(terminal.is_raw());
    terminal.running.signal(libc::SIGTERM);
    assert_eq!(terminal.exit_status(), Some(143));
    assert!(!terminal.is_raw());
}

#[test]
fn a_long_replay_shows_its_progress() {
    let folder = Folder::new();
    folder.add_rows("1", &"a,1,1 ".repeat(1_000_000));
    let sql = format!("{STREAM} {WINDOWS}");
    let mut terminal = Terminal::start(folder.command(&["replay", "-c", &sql, "--step-rows", "1"]));
    terminal.see_that(|screen| screen.contains('░') && screen.contains('%'));
    terminal.press("\x03");
    assert_eq!(terminal.exit_status(), Some(130));
    terminal.see_that(|screen| screen.trim() == "interrupted");
}
