//! Queries on a cluster within this process. `tests/live` has those that need processes of their own.

use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use arrow::datatypes::DataType;
use arrow::util::pretty::pretty_format_batches;
use datafusion::logical_expr::{Volatility, create_udf};

use super::address::Address;
use super::inbox::Inbox;
use super::packets::{Envelope, Label, Sender, pack};
use super::stages::Input;
use crate::{Error, Mode, Options, Replay, Result};

static SCHEDULER: LazyLock<String> = LazyLock::new(|| {
    let any: SocketAddr = ([127, 0, 0, 1], 0).into();
    let address = TcpListener::bind(any).unwrap().local_addr().unwrap();
    let (url, probe) = (format!("df://{address}"), Address::parse(&address.to_string()).unwrap());
    let wait_until = |is_so: fn(Result<bool>) -> bool| {
        let tries = (0..3000).map(|_| (std::thread::sleep(Duration::from_millis(20)), is_so(probe.has_executors())));
        assert!(tries.into_iter().any(|(_, is_so)| is_so));
    };
    std::thread::spawn(move || super::scheduler(address));
    wait_until(|answer| answer.is_ok());
    std::thread::spawn(move || super::executor(&address.to_string(), any, Options::new().threads(2)));
    wait_until(|answer| answer.unwrap());
    // Ballista catches these for the whole process, and the tests could then not be interrupted.
    for signal in [libc::SIGINT, libc::SIGTERM] {
        // SAFETY: the default action runs no code of ours.
        assert_ne!(unsafe { libc::signal(signal, libc::SIG_DFL) }, libc::SIG_ERR);
    }
    url
});

/// Runs `query` over three files of rows that are somewhat out of order.
fn answer(options: Options, query: &str) -> Result<String> {
    let folder = tempfile::tempdir().unwrap();
    for file in 0..3 {
        let rows = (file * 40..file * 40 + 40).map(|row| format!("{},{},{row}\n", row * 7 % 5, row - row * 13 % 9));
        std::fs::write(folder.path().join(format!("{file}.csv")), "k,t,v\n".to_string() + &rows.collect::<String>())?;
    }
    let db = options.threads(3).step_rows(7).mode(Mode::Replay(Replay::default())).open().wait()?;
    db.execute(format!(
        "CREATE STREAM s (k BIGINT, t BIGINT, v BIGINT, ts AS to_timestamp_seconds(t), \
         WATERMARK FOR ts AS ts - INTERVAL '3 seconds') WITH (path = '{}')",
        folder.path().display()
    ))
    .wait()?;
    let batches = db.query(query).wait()?.blocking().collect::<Result<Vec<_>>>()?;
    Ok(pretty_format_batches(&batches)?.to_string())
}

#[test]
fn rows_come_in_the_order_of_one_machine() {
    let query = "SELECT v, _watermark, running_sum FROM s CALL running_sum(v) OVER (PARTITION BY k)";
    let chained = "SELECT v, running_sum, row_number \
                   FROM s CALL running_sum(v) OVER (PARTITION BY k ORDER BY ts) CALL counter() OVER (PARTITION BY v % 2)";
    for query in [query, chained] {
        assert_eq!(answer(Options::new().cluster(&*SCHEDULER), query).unwrap(), answer(Options::new(), query).unwrap());
    }
}

#[test]
fn what_an_executor_lacks_is_named() {
    let same = Arc::new(|arguments: &[datafusion::logical_expr::ColumnarValue]| Ok(arguments[0].clone()));
    let function = create_udf("only_here", vec![DataType::Int64], DataType::Int64, Volatility::Immutable, same);
    let error =
        answer(Options::new().function(function).cluster(&*SCHEDULER), "SELECT only_here(v) FROM s").unwrap_err();
    assert!(matches!(error, Error::Sql(_)), "{error}");
    assert!(
        error.message().starts_with("the executor at 127.0.0.1:") && error.message().contains("only_here"),
        "{error}"
    );
}

#[test]
fn one_whole_attempt_of_each_sender_is_kept() {
    let input = [Input { node: 7, chains: vec![2], ..Input::default() }];
    let sealed = |packets: &[(usize, u32, u64, bool)]| {
        let mut inbox = Inbox::new().unwrap();
        for &(task, attempt, number, is_end) in packets {
            let label = if is_end { Label::End(0) } else { Label::Report };
            inbox
                .add(&pack(0, &Envelope { sender: Sender { node: 7, task, attempt }, number, label }, &[]).unwrap())
                .unwrap();
        }
        let kept = |(envelope, _): &(Envelope, _)| (envelope.sender.task, envelope.sender.attempt, envelope.number);
        inbox.seal(&input, 0).then(|| inbox.packets.iter().map(kept).collect::<Vec<_>>())
    };
    let (cut_short, whole, other) = ([(0, 1, 0, false)], [(0, 2, 1, true), (0, 2, 0, false)], [(1, 5, 0, true)]);
    let again = [(1, 6, 0, true)];
    let all = [&other[..], &cut_short, &whole, &whole, &again].concat();
    assert_eq!(sealed(&all), Some(vec![(0, 2, 0), (0, 2, 1), (1, 5, 0)]));
    assert_eq!(sealed(&[cut_short, other].concat()), None);
    assert_eq!(sealed(&[whole[0], other[0]]), None);
    assert_eq!(sealed(&whole), None);
}
