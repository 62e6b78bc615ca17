//! Commits the offsets of snapshots to a consumer group, for lag monitors. Nothing reads them back.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::connectors::kafka::client::{Client, Fault};
use crate::connectors::kafka::connection::Connection;
use crate::error::Result;

const REQUEST_WAIT: Duration = Duration::from_secs(5);
/// How long a process that ends waits for its last commit.
const CLOSING_WAIT: Duration = Duration::from_secs(3);
/// Unchanged offsets are committed again this often, since brokers forget those of a quiet group.
const RENEWAL: Duration = Duration::from_secs(60);

/// The offsets that were last committed, and when.
type Committed = Arc<(Mutex<Option<(Vec<i64>, Instant)>>, Condvar)>;

pub struct Group {
    connection: Connection,
    name: String,
    /// To a thread that starts with the first commit.
    requests: Option<Sender<Vec<i64>>>,
    /// The offsets that were last asked for, and when.
    wanted: Option<(Vec<i64>, Instant)>,
    committed: Committed,
}

impl Group {
    pub fn of(connection: &Connection) -> Result<Option<Self>> {
        let is_name = |text: &str| !text.is_empty() && !text.contains('\0');
        let name = connection.options.parsed("group", "a name", |text| is_name(text).then(|| text.to_string()))?;
        let connection = connection.clone();
        Ok(name.map(|name| Self { connection, name, requests: None, wanted: None, committed: Committed::default() }))
    }

    /// Does not wait. If it fails, the next call tries again.
    pub fn commit(&mut self, offsets: &[i64]) {
        if self.committed.0.lock().as_ref().is_some_and(|(done, when)| done == offsets && when.elapsed() < RENEWAL) {
            return;
        }
        let requests = self.requests.get_or_insert_with(|| {
            let ((sender, requests), committed) = (channel(), self.committed.clone());
            let (connection, name) = (self.connection.clone(), self.name.clone());
            let work = move || {
                if let Err(error) = serve(&connection, &name, &requests, &committed) {
                    warn(&connection, error.message());
                }
            };
            if let Err(error) = std::thread::Builder::new().name("tailrace-kafka-group".into()).spawn(work) {
                warn(&self.connection, &error.to_string());
            }
            sender
        });
        self.wanted = requests.send(offsets.to_vec()).is_ok().then(|| (offsets.to_vec(), Instant::now()));
    }

    /// Gives the last commit a moment to arrive.
    pub fn wait(&self) {
        let Some((wanted, asked)) = &self.wanted else { return };
        let (committed, changed) = &*self.committed;
        let is_behind =
            |committed: &mut Option<(Vec<i64>, _)>| committed.as_ref().is_none_or(|(done, _)| done != wanted);
        changed.wait_while_until(&mut committed.lock(), is_behind, *asked + CLOSING_WAIT);
    }
}

fn warn(connection: &Connection, cause: &str) {
    let (group, topic) = (connection.options.written("group").unwrap_or_default(), connection.written_topic());
    tracing::warn!("cannot commit the offsets of topic {topic} to group {group}, which only monitors need: {cause}");
}

fn serve(connection: &Connection, group: &str, requests: &Receiver<Vec<i64>>, committed: &Committed) -> Result<()> {
    let (client, mut has_warned) = (Client::consumer(connection, &[])?, false);
    while let Ok(offsets) = requests.recv() {
        let offsets = requests.try_iter().last().unwrap_or(offsets);
        client.listen(Duration::ZERO)?;
        let outcome = client.commit(group, &offsets, REQUEST_WAIT);
        let had_warned = std::mem::replace(&mut has_warned, outcome.is_err());
        match outcome {
            Ok(()) => {
                *committed.0.lock() = Some((offsets, Instant::now()));
                committed.1.notify_all();
            }
            Err(_) if had_warned => {}
            Err(Fault::Passing(cause)) => warn(connection, &cause),
            Err(Fault::NoTopic) => warn(connection, "there is no such topic"),
            Err(Fault::Final(error)) => warn(connection, error.message()),
        }
    }
    Ok(())
}
