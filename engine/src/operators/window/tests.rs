//! Each kind of window against a batch reference, at any step size, with late rows and restarts.

use std::collections::BTreeMap;

use chrono::DateTime;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tailrace_sql::{Clause, parse_query};

use super::{Label, RowWindows, Sessions, WindowAggregate, Windows};
use crate::delta::Delta;
use crate::error::Result;
use crate::operators::aggregate::Aggregation;
use crate::operators::aggregate::tests::{
    MILLISECOND, Row, TIME, aggregation, answer, batch, by_key, reference, times,
};
use crate::operators::testing::{Event, Outcome, run};
use crate::operators::{Dropped, Emit, OperatorSpec, Transform};
use crate::time::{END, Time, Unit, instant, ticks};

fn windows(clause: &str) -> Result<Windows> {
    let query = parse_query(&format!("SELECT 1 FROM s WINDOW {clause}"))?;
    let Clause::Window { kind, .. } = &query.clauses[0] else { unreachable!() };
    Windows::new(kind, Unit::of(times([]).data_type()))
}

/// Rows around 1970, each with its watermark less the grace, and the events that deliver them.
struct Stream {
    rows: Vec<(Row, i64)>,
    events: Vec<Event>,
    grace: Time,
}

fn stream(random: &mut StdRng, disorder: i64) -> Stream {
    let (delay, grace) = (random.random_range(0..=disorder), random.random_range(0..=disorder / 4));
    let (mut now, mut greatest, mut stream) =
        (-40, None, Stream { rows: Vec::new(), events: Vec::new(), grace: Time::from(grace) * MILLISECOND });
    for _ in 0..random.random_range(1..12) {
        let (mut rows, mut marks) = (Vec::new(), Vec::new());
        for _ in 0..random.random_range(1..16) {
            now += if random.random_bool(0.03) { 30 } else { random.random_range(0..3) };
            let time = (disorder == 0 || random.random_bool(0.97)).then(|| now - random.random_range(0..=disorder));
            let (row, mark) =
                (Row::random(random, time, stream.rows.len()), greatest.map(|greatest: i64| greatest - delay));
            stream.rows.push((row.clone(), mark.map_or(i64::MIN, |mark| mark - grace)));
            rows.push(row);
            marks.push(mark);
            greatest = greatest.max(time);
        }
        stream.events.push(Event::Rows(0, Delta { watermarks: Some(times(marks)), ..batch(&rows).into() }));
        stream
            .events
            .extend(greatest.map(|time| Event::Watermarks(vec![Time::from(time - delay - grace) * MILLISECOND])));
    }
    stream.events.push(Event::Mark);
    stream
}

fn emit(seed: u64) -> Emit {
    if seed.is_multiple_of(3) { Emit::Changes } else { Emit::Final }
}

/// Checks the answer, that changes are up to date, that nothing comes out behind `bound`, and that all is freed.
fn check(
    spec: &dyn OperatorSpec,
    aggregation: &Aggregation,
    stream: &Stream,
    expected: &[Delta],
    seed: u64,
    bound: impl Fn(Time, Time) -> Time,
) -> Outcome {
    let outcome = run(spec, 1, &stream.events, seed).unwrap();
    assert_eq!(answer(&outcome.deltas), answer(expected), "seed {seed}");
    if aggregation.emit == Emit::Changes {
        assert_eq!(outcome.marks[0].emitted, outcome.deltas.len(), "seed {seed}");
    }
    for step in &outcome.steps {
        let starts = outcome.deltas[step.emitted..]
            .iter()
            .flat_map(|delta| ticks(delta.batch.column(aggregation.keys.len())).to_vec());
        let earliest = starts.min().map_or(END, |start| Time::from(start) * MILLISECOND);
        assert!(earliest >= bound(step.watermarks[0], step.held), "seed {seed}");
    }
    let last = outcome.steps.last().unwrap();
    assert_eq!((last.size.keys, last.size.rows, last.held), (0, 0, END), "seed {seed}");
    outcome
}

/// Checks that by the last watermark exactly the windows that are `closed`, by their start and end, have come out.
fn check_promptness(outcome: &Outcome, aggregation: &Aggregation, closed: impl Fn(i64, i64, i64) -> bool) {
    let (mark, at) = (&outcome.marks[0], aggregation.keys.len());
    let watermark = Unit::of(times([]).data_type()).floor(mark.watermarks[0]);
    for (position, delta) in outcome.deltas.iter().enumerate().filter(|_| aggregation.emit == Emit::Final) {
        let bounds = ticks(delta.batch.column(at)).to_vec().into_iter().zip(ticks(delta.batch.column(at + 1)).to_vec());
        bounds.for_each(|(start, end)| assert_eq!(closed(start, end, watermark), position < mark.emitted));
    }
}

#[test]
fn hopping_windows_take_rows_in_any_order() {
    for seed in 0..3 {
        let random = &mut StdRng::seed_from_u64(seed);
        let aggregation = Aggregation { keys: Vec::new(), ..aggregation(random, Emit::Final) };
        let row = |number| {
            let time = random.random_range(-400..400);
            Row::random(random, Some(time), number)
        };
        let (rows, mut taken) = ((0..400).map(row).collect::<Vec<_>>(), BTreeMap::<_, Vec<_>>::new());
        for (row, time) in rows.iter().filter_map(|row| Some((row, row.time?))) {
            (time - 4..=time)
                .filter(|start| start % 2 == 0)
                .for_each(|start| taken.entry(start).or_default().push(row.clone()));
        }
        let expected: Vec<_> =
            taken.iter().map(|(&start, rows)| reference(&aggregation, rows, &[start, start + 5])).collect();
        let windows = windows("HOPPING (SIZE 5 ms, ADVANCE BY 2 ms)").unwrap();
        let spec = WindowAggregate { aggregation, time: TIME, windows, grace: 0 };
        let events = [Event::Rows(0, batch(&rows).into()), Event::Watermarks(vec![0])];
        assert_eq!(answer(&run(&spec, 1, &events, seed).unwrap().deltas), answer(&expected), "seed {seed}");
    }
}

#[test]
fn time_windows_equal_a_batch() {
    for seed in 0..240 {
        let random = &mut StdRng::seed_from_u64(seed);
        let (size, offset, kind) = (random.random_range(1..30_i64), random.random_range(-9..9_i64), seed / 3 % 4);
        let advance =
            [size, random.random_range(1..35), random.random_range(1..4), random.random_range(1..=size)][kind as usize];
        let name = if kind == 3 { "CUMULATING" } else { "HOPPING" };
        let windows =
            windows(&format!("{name} (SIZE {size} ms, ADVANCE BY {advance} ms, OFFSET {offset} ms)")).unwrap();
        let all: Vec<(i64, i64)> = match kind {
            3 => (-99..999)
                .flat_map(|n| {
                    (1..=size)
                        .filter(|end| end % advance == 0 || *end == size)
                        .map(move |end| (n * size, n * size + end))
                })
                .collect(),
            _ => (-99..999).map(|n| (n * advance, n * advance + size)).collect(),
        };
        let (stream, aggregation) = (stream(random, 16), aggregation(random, emit(seed)));
        let (mut taken, mut late, mut labels) = (BTreeMap::<_, Vec<_>>::new(), 0, Vec::new());
        for (row, mark) in &stream.rows {
            let shifted = all.iter().map(|&(start, end)| (start + offset, end + offset));
            let holding: Vec<_> =
                shifted.filter(|&(start, end)| row.time.is_some_and(|time| start <= time && time < end)).collect();
            late += u64::from(holding.iter().any(|(_, end)| end <= mark));
            for window in holding.into_iter().filter(|(_, end)| end > mark) {
                taken.entry(window).or_default().push(row);
                labels.push(window);
            }
        }
        let mut expected = Vec::new();
        for ((start, end), rows) in taken {
            expected
                .extend(by_key(&aggregation, rows).iter().map(|group| reference(&aggregation, group, &[start, end])));
        }
        let spec = WindowAggregate {
            aggregation: aggregation.clone(),
            time: TIME,
            windows: windows.clone(),
            grace: stream.grace,
        };
        let outcome =
            check(&spec, &aggregation, &stream, &expected, seed, |watermark, _| windows.start_bound(watermark));
        check_promptness(&outcome, &aggregation, |_, end, watermark| end <= watermark);
        let timeless = stream.rows.iter().filter(|(row, _)| row.time.is_none()).count() as u64;
        assert_eq!((outcome.dropped.late, outcome.dropped.timeless), (late, timeless), "seed {seed}");

        let (label, mut labelled) = (Label::new(&aggregation.input, TIME, windows, stream.grace), Vec::new());
        for event in &stream.events {
            if let Event::Rows(_, delta) = event {
                let rows = label.apply(delta, &mut Dropped::default()).unwrap().batch;
                let bound = |back: usize| ticks(rows.column(rows.num_columns() - back)).to_vec();
                labelled.extend(bound(2).into_iter().zip(bound(1)));
            }
        }
        assert_eq!(labelled, labels, "seed {seed}");
    }
}

#[test]
fn sessions_equal_a_batch() {
    for seed in 0..240 {
        let random = &mut StdRng::seed_from_u64(seed);
        let (gap, longest) = (random.random_range(1..8_i64), (seed % 2 == 0).then(|| random.random_range(1..20_i64)));
        let (stream, aggregation) = (stream(random, 24), aggregation(random, emit(seed)));
        let kept = stream.rows.iter().filter(|(row, mark)| row.time.is_some_and(|time| time >= *mark));
        let mut expected = Vec::new();
        for mut rest in by_key(&aggregation, kept.map(|(row, _)| row)) {
            rest.sort_by_key(|row| row.time);
            while !rest.is_empty() {
                let time = |row: usize| rest[row].time.unwrap();
                let is_cut = |&row: &usize| {
                    time(row) - time(row - 1) > gap || longest.is_some_and(|longest| time(row) - time(0) >= longest)
                };
                let length = (1..rest.len()).find(is_cut).unwrap_or(rest.len());
                expected.push(reference(&aggregation, &rest[..length], &[time(0), time(length - 1) + gap]));
                rest.drain(..length);
            }
        }
        let nanos = |ticks: i64| Time::from(ticks) * MILLISECOND;
        let spec = Sessions {
            aggregation: aggregation.clone(),
            time: TIME,
            gap: nanos(gap),
            max_duration: longest.map(nanos),
            grace: stream.grace,
        };
        let outcome = check(&spec, &aggregation, &stream, &expected, seed, Time::min);
        check_promptness(&outcome, &aggregation, |start, end, watermark| {
            end < watermark || longest.is_some_and(|longest| start + longest <= watermark)
        });
    }
}

#[test]
fn row_windows_equal_a_batch() {
    for seed in 0..150 {
        let random = &mut StdRng::seed_from_u64(seed);
        let size = random.random_range(1..14);
        let advance = [size, random.random_range(1..3), random.random_range(1..16), size][seed as usize % 4];
        let (stream, aggregation) = (stream(random, 0), aggregation(random, emit(seed)));
        let mut expected = Vec::new();
        for rows in by_key(&aggregation, stream.rows.iter().map(|(row, _)| row)) {
            for window in (0..rows.len()).step_by(advance).map(|first| &rows[first..rows.len().min(first + size)]) {
                expected.push(reference(
                    &aggregation,
                    window,
                    &[&window[0], &window[window.len() - 1]].map(|row| row.time.unwrap()),
                ));
            }
        }
        let spec =
            RowWindows { aggregation: aggregation.clone(), time: TIME, size: size as u64, advance: advance as u64 };
        check(&spec, &aggregation, &stream, &expected, seed, Time::min);
    }
}

/// The bounds, to the minute, of the windows that hold a time in UTC.
fn holding(clause: &str, time: &str) -> Vec<String> {
    let time =
        Time::from(DateTime::parse_from_rfc3339(&format!("{time}:00Z")).unwrap().timestamp_millis()) * MILLISECOND;
    let (windows, minute) = (windows(clause).unwrap(), |time: Time| instant(time)[..16].to_string());
    let pane = windows.pane(time);
    assert!((pane.from..pane.until).contains(&time));
    (pane.first..=pane.last)
        .map(|window| format!("{} {}", minute(windows.start(window)), minute(windows.end(window))))
        .collect()
}

#[test]
fn windows_follow_the_calendar_and_the_clock() {
    let paris_day = "TUMBLING (SIZE 1 DAY, TIME ZONE 'Europe/Paris')";
    let night = "BOUNDARIES ('02:30', '14:00', TIME ZONE 'europe/paris')";
    let cases: [(&str, &str, &[&str]); 11] = [
        (paris_day, "2024-03-31T12:00", &["2024-03-30T23:00 2024-03-31T22:00"]),
        (paris_day, "2024-10-27T22:30", &["2024-10-26T22:00 2024-10-27T23:00"]),
        (
            "TUMBLING (SIZE 2 HOURS, TIME ZONE 'Europe/Paris')",
            "2024-07-01T00:00",
            &["2024-06-30T23:00 2024-07-01T01:00"],
        ),
        ("TUMBLING (SIZE 1 DAY, TIME ZONE '+05:30')", "1969-12-31T00:00", &["1969-12-30T18:30 1969-12-31T18:30"]),
        ("TUMBLING (SIZE 1 WEEK)", "1969-12-28T23:59", &["1969-12-22T00:00 1969-12-29T00:00"]),
        ("TUMBLING (SIZE 3 MONTHS, OFFSET 6 HOURS)", "1900-04-01T05:00", &["1900-01-01T06:00 1900-04-01T06:00"]),
        (
            "HOPPING (SIZE 2 MONTHS, ADVANCE BY 1 MONTH)",
            "2024-02-29T00:00",
            &["2024-01-01T00:00 2024-03-01T00:00", "2024-02-01T00:00 2024-04-01T00:00"],
        ),
        (
            "CUMULATING (SIZE 1 MONTH, ADVANCE BY 2 WEEKS)",
            "2024-02-20T00:00",
            &["2024-02-01T00:00 2024-02-29T00:00", "2024-02-01T00:00 2024-03-01T00:00"],
        ),
        (
            "CUMULATING (SIZE 1 DAY, ADVANCE BY 12 HOURS, TIME ZONE 'Europe/Paris')",
            "2024-10-27T21:00",
            &["2024-10-26T22:00 2024-10-27T22:00", "2024-10-26T22:00 2024-10-27T23:00"],
        ),
        // A boundary that the clock skips falls on the change; one that it shows twice, on the first time.
        (night, "2024-03-31T01:10", &["2024-03-31T01:00 2024-03-31T12:00"]),
        (night, "2024-10-27T01:10", &["2024-10-27T00:30 2024-10-27T13:00"]),
    ];
    for (clause, time, expected) in cases {
        assert_eq!(holding(clause, time), expected, "{clause}");
    }
}

#[test]
fn what_cannot_be_windowed_is_an_error() {
    let misspelt = windows("TUMBLING (SIZE 1 DAY, TIME ZONE 'Europe/Pari')").unwrap_err();
    assert_eq!(misspelt.hint(), Some("did you mean Europe/Paris?"));
    assert!(windows("TUMBLING (SIZE 1500 MICROSECONDS)").is_err());
    for clause in ["TUMBLING (SIZE 1 HOUR)", "CUMULATING (SIZE 1 YEAR, ADVANCE BY 1 DAY, TIME ZONE 'Asia/Tokyo')"] {
        for time in [i64::MIN, i64::MAX] {
            let rows = batch(&[Row::random(&mut StdRng::seed_from_u64(0), Some(time), 0)]);
            let label = Label::new(&rows.schema(), TIME, windows(clause).unwrap(), 0);
            assert!(
                label.apply(&rows.into(), &mut Dropped::default()).unwrap_err().message().contains("outside the range")
            );
        }
    }
}
