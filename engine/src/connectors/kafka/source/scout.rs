//! The thread that does all of a reader's waiting: it finds the partitions, where each starts and where it ends now.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::connectors::Start;
use crate::connectors::kafka::client::{Client, Fault, Place};
use crate::connectors::kafka::connection::Connection;
use crate::connectors::kafka::outage::Outage;
use crate::error::{Error, Result, guarded};

/// How often the ends are asked for: usually, and where idleness hangs on them.
const INTERVALS: [Duration; 2] = [Duration::from_secs(1), Duration::from_millis(200)];
/// How often new partitions are looked for.
const DESCRIPTION_INTERVAL: Duration = Duration::from_secs(2);
/// How long a read that is meant to end waits for its brokers, also in a live database.
const ONE_SHOT_PATIENCE: Duration = Duration::from_secs(30);

/// What a snapshot keeps of a reader.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    /// As it was written.
    pub topic: String,
    pub topic_id: Option<String>,
    /// Of each partition, the offset to read next. None until the brokers have first answered.
    pub offsets: Vec<i64>,
}

#[derive(Debug, Default)]
pub struct Errand {
    pub position: Position,
    /// Where to begin without offsets.
    pub start: Start,
    /// Whether to go on past the present ends, and look for new partitions.
    pub follows: bool,
    /// About how much may be fetched ahead, of all partitions together.
    pub buffer_bytes: usize,
}

/// The topic as it was last seen.
pub struct Report {
    /// It fetches every partition from its start.
    pub fetcher: Arc<Client>,
    pub topic_id: Option<String>,
    pub starts: Vec<i64>,
    pub ends: Vec<i64>,
    /// Without a new report by then, the brokers are out of reach.
    pub holds_until: Instant,
}

type Board = Arc<Mutex<Result<Option<Arc<Report>>>>>;

/// The thread ends soon after this is dropped.
pub struct Scout {
    board: Board,
    _recall: Sender<()>,
}

impl Scout {
    pub fn start(connection: &Connection, errand: Errand) -> Result<Self> {
        let (board, (recall, recalled)) = (Arc::new(Mutex::new(Ok(None))), channel());
        let task = format!("read topic {}", connection.written_topic());
        let patience = connection.outage_timeout.or((!errand.follows).then_some(ONE_SHOT_PATIENCE));
        let mut rounds = Rounds {
            control: Client::consumer(connection, &[])?,
            fetcher: None,
            outage: Outage::new(task.clone(), patience),
            interval: INTERVALS[usize::from(errand.follows && connection.options.has("idle_timeout"))],
            connection: connection.clone(),
            errand,
            described: None,
            starts: Vec::new(),
            ends: Vec::new(),
        };
        let own: Board = board.clone();
        std::thread::Builder::new().name("tailrace-kafka".into()).spawn(move || {
            if let Err(error) = guarded(|| rounds.run(&own, &recalled)) {
                *own.lock() = Err(error.context(format!("cannot {task}")));
                // The fetcher is to be dropped here, after the reader has let go of it.
                let _ = recalled.recv();
            }
        })?;
        Ok(Self { board, _recall: recall })
    }

    /// The newest report, once there is one.
    pub fn report(&self) -> Result<Option<Arc<Report>>> {
        self.board.lock().clone()
    }
}

struct Rounds {
    /// Apart from the fetcher, so that its requests do not queue behind fetches.
    control: Client,
    fetcher: Option<Arc<Client>>,
    connection: Connection,
    errand: Errand,
    outage: Outage,
    interval: Duration,
    /// When the topic was last described, and how many partitions it had.
    described: Option<(Instant, usize)>,
    starts: Vec<i64>,
    ends: Vec<i64>,
}

pub fn lost(what: String) -> Error {
    Error::io(what).with_hint("to start again from what the topic holds now, use RESET JOB")
}

impl Rounds {
    fn run(&mut self, board: &Board, recalled: &Receiver<()>) -> Result<()> {
        loop {
            let began = Instant::now();
            let outcome = self.look(self.outage.wait());
            if outcome.is_err() {
                self.described = None;
            }
            match outcome {
                Ok(fetcher) => {
                    let (topic_id, starts, ends) =
                        (self.errand.position.topic_id.clone(), self.starts.clone(), self.ends.clone());
                    let allowance = self.interval + 2 * began.elapsed().min(Duration::from_secs(1));
                    let holds_until = Instant::now() + self.interval + allowance;
                    *board.lock() = Ok(Some(Arc::new(Report { fetcher, topic_id, starts, ends, holds_until })));
                    self.outage.ended();
                }
                Err(Fault::Passing(cause)) => self.outage.failed(began, &cause)?,
                Err(Fault::NoTopic) if self.errand.follows => self.outage.failed(began, "there is no such topic")?,
                Err(Fault::NoTopic) => return Err(Error::io("there is no such topic").with_hint("check its name")),
                Err(Fault::Final(error)) => return Err(error),
            }
            if recalled.recv_timeout(self.interval) != Err(RecvTimeoutError::Timeout) {
                return Ok(());
            }
        }
    }

    fn look(&mut self, wait: Duration) -> Result<Arc<Client>, Fault> {
        self.control.listen(Duration::ZERO)?;
        let partitions = match self.described.filter(|(when, _)| when.elapsed() < DESCRIPTION_INTERVAL) {
            Some((_, partitions)) => partitions,
            None => self.describe(wait)?,
        };
        let ends = self.known_offsets(partitions, Place::End, wait)?;
        let fetcher = match &self.fetcher {
            Some(fetcher) => fetcher.clone(),
            None => self.begin(&ends, wait)?,
        };
        fetcher.listen(Duration::ZERO)?;
        if self.errand.follows {
            if partitions > self.starts.len() {
                fetcher.refresh(wait)?;
                (self.starts.len()..partitions).try_for_each(|_| fetcher.fetch_next_partition(0))?;
                self.starts.resize(partitions, 0);
                tracing::info!("topic {} now has {partitions} partitions", self.connection.written_topic());
            }
            self.ends = ends;
        }
        Ok(fetcher)
    }

    /// Makes sure that it is the topic that has been read so far, and counts its partitions.
    fn describe(&mut self, wait: Duration) -> Result<usize, Fault> {
        let (found, position) = (self.control.describe(wait)?, &mut self.errand.position);
        let known = position.offsets.len().max(self.starts.len());
        let is_same = match (&position.topic_id, &found.id) {
            (Some(before), Some(now)) => before == now,
            _ => position.topic == self.connection.written_topic(),
        };
        if known > 0 && !is_same {
            let what = "it is not the topic that was read before, but another one or one that was created anew";
            return Err(lost(what.into()).into());
        } else if found.partitions < known {
            // A broker may not have heard of the newest yet.
            return Err(Fault::Passing(format!("it has {} partitions, and had {known}", found.partitions)));
        }
        position.topic = self.connection.written_topic().into();
        position.topic_id = found.id.or(position.topic_id.take());
        self.described = Some((Instant::now(), found.partitions));
        Ok(found.partitions)
    }

    fn known_offsets(&self, partitions: usize, place: Place, wait: Duration) -> Result<Vec<i64>, Fault> {
        let offsets: Option<_> = self.control.offsets(partitions, place, wait)?.into_iter().collect();
        offsets.ok_or_else(|| Fault::Passing("a broker gave no offset".into()))
    }

    /// Starts to fetch, when the brokers have first answered.
    fn begin(&mut self, ends: &[i64], wait: Duration) -> Result<Arc<Client>, Fault> {
        let mut starts = match self.errand.position.offsets.clone() {
            saved if saved.is_empty() => self.first_offsets(ends, wait)?,
            saved => saved,
        };
        // Partitions that were added meanwhile are read whole.
        starts.resize(ends.len(), 0);
        if let Some(partition) = (0..ends.len()).find(|&partition| starts[partition] > ends[partition]) {
            let (start, end) = (starts[partition], ends[partition]);
            let what = format!("partition {partition} was read up to offset {start}, but now ends at {end}");
            return Err(lost(what).into());
        }
        let share = (self.errand.buffer_bytes / ends.len()).clamp(128 << 10, 32 << 20);
        let settings = [
            // A queue that is nearly full still takes a whole fetch, and a queued message costs about 300 bytes more.
            ("queued.max.messages.kbytes", (share / 2) >> 10),
            ("queued.min.messages", share / 512),
            ("max.partition.fetch.bytes", (share / 4).min(1 << 20)),
            ("fetch.max.bytes", 16 << 20),
            ("fetch.queue.backoff.ms", 5),
            ("fetch.wait.max.ms", if self.errand.follows { 100 } else { 10 }),
            ("fetch.error.backoff.ms", 100),
        ];
        let fetcher = Client::consumer(&self.connection, &settings.map(|(name, value)| (name, value.to_string())))?;
        starts.iter().try_for_each(|&start| fetcher.fetch_next_partition(start))?;
        if self.errand.follows {
            tracing::info!("following topic {} from the offsets {starts:?}", self.connection.written_topic());
        }
        (self.starts, self.ends) = (starts, ends.to_vec());
        Ok(self.fetcher.insert(Arc::new(fetcher)).clone())
    }

    /// Where a new job begins.
    fn first_offsets(&self, ends: &[i64], wait: Duration) -> Result<Vec<i64>, Fault> {
        let mut starts = match self.errand.start {
            Start::Latest => return Ok(ends.to_vec()),
            _ => self.known_offsets(ends.len(), Place::Beginning, wait)?,
        };
        if let Start::At(time) = self.errand.start {
            let at = |timestamp| self.control.offsets(ends.len(), Place::At(timestamp), wait);
            let (first, found) = (at(0)?, at(super::timestamp_from(time))?);
            // A broker that cannot search by time finds nothing even from the epoch on. The reader then skips.
            for partition in (0..ends.len()).filter(|&partition| first[partition].is_some()) {
                starts[partition] = found[partition].unwrap_or(ends[partition]);
            }
        }
        // The ends were asked for first, so on a busy topic they may be behind.
        Ok(starts.into_iter().zip(ends).map(|(start, &end)| start.min(end)).collect())
    }
}
