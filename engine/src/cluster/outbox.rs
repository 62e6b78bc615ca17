//! Gathers the rows of a task, and sends each to the task that is to have it.

use arrow::array::{Array, AsArray, Int64Array, RecordBatch, UInt32Array};

use super::fragment::with_positions;
use super::inbox::positions;
use super::packets::{Envelope, Label, POSITION_BITS, Rows, Sender, body_of, pack, routes};
use super::stages::{Route, Stage, Ticket};
use crate::delta::{BATCH_ROWS, Delta};
use crate::error::Result;
use crate::runtime::Instant;
use crate::runtime::exchange::portions;
use crate::state::shard_of_rows;
use crate::time::{SECOND, Time, Unit, ticks};

/// More rows than this do not gather, however many tasks they are for.
const MOST_GATHERED: usize = 1 << 20;

pub type Post<'a> = dyn FnMut(RecordBatch) -> Result<()> + 'a;

#[derive(Default)]
struct Target {
    route: u32,
    gathered: Vec<Delta>,
    packets: u64,
}

pub struct Outbox<'a> {
    stage: &'a Stage,
    ticket: &'a Ticket,
    sender: Sender,
    post: &'a mut Post<'a>,
    targets: Vec<Target>,
    gathered: usize,
    most: usize,
    /// The latest, and those when it last sent.
    bounds: [Vec<Instant>; 2],
    pub rows: u64,
    pub bytes: u64,
}

impl<'a> Outbox<'a> {
    /// About `rows_each` gather for each target, but no more than `most` in all.
    pub fn new(
        stage: &'a Stage,
        ticket: &'a Ticket,
        [rows_each, most]: [usize; 2],
        post: &'a mut Post<'a>,
    ) -> Result<Self> {
        let targets: Vec<_> =
            routes(stage.targets.max(1))?.into_iter().map(|route| Target { route, ..Target::default() }).collect();
        let most = rows_each.min(BATCH_ROWS).saturating_mul(targets.len()).min(most).min(MOST_GATHERED);
        let sender = Sender { node: stage.top.node(), task: ticket.task, attempt: rand::random() };
        Ok(Self {
            stage,
            ticket,
            sender,
            post,
            targets,
            gathered: 0,
            most,
            bounds: Default::default(),
            rows: 0,
            bytes: 0,
        })
    }

    pub fn add(&mut self, mut rows: Delta) -> Result<()> {
        if rows.is_empty() {
            return Ok(());
        }
        if let Route::Keys { is_placed: true, .. } = self.stage.route {
            let first = ((self.ticket.task as i64) << POSITION_BITS) + self.rows as i64;
            rows = with_positions(&rows, Int64Array::from_iter_values(first..first + rows.len() as i64))?;
        }
        (self.rows, self.gathered) = (self.rows + rows.len() as u64, self.gathered + rows.len());
        match self.owners(&rows)? {
            Some(owners) => self.deal(&rows, &owners)?,
            None => {
                let own = self.own_target();
                self.targets[own].gathered.push(rows);
            }
        }
        if self.gathered >= self.most { self.send(false) } else { Ok(()) }
    }

    /// Where rows go that are not dealt out.
    fn own_target(&self) -> usize {
        self.ticket.task % self.targets.len()
    }

    /// Each row's target, where they have different ones.
    fn owners(&self, rows: &Delta) -> Result<Option<Vec<u32>>> {
        let count = self.targets.len();
        Ok(Some(match &self.stage.route {
            Route::Whole | Route::All => return Ok(None),
            _ if count == 1 => return Ok(None),
            Route::Keys { columns, .. } => {
                // A task divides its keys among shards by the first bits of this hash, so later ones choose the task.
                let shards = shard_of_rows(&rows.columns(columns), rows.len(), 1 << 31)?;
                shards.into_iter().map(|shard| (shard & 0xffff) % count as u32).collect()
            }
            Route::Back => positions(rows).iter().map(|position| (position >> POSITION_BITS) as u32).collect(),
            Route::Times { column, ends } => {
                let column = rows.batch.column(*column);
                let (unit, times) = (Unit::of(column.data_type()), ticks(column));
                let ends: Vec<_> = ends.iter().map(|&end| unit.ceil(Time::from(end) * SECOND)).collect();
                let range = |row: usize| match column.is_null(row) {
                    true => ends.len(),
                    false => ends.partition_point(|&end| end <= times[row]),
                };
                (0..rows.len()).map(|row| range(row) as u32).collect()
            }
        }))
    }

    fn deal(&mut self, rows: &Delta, owners: &[u32]) -> Result<()> {
        let mut picks = vec![Vec::new(); self.targets.len()];
        owners.iter().zip(0..).for_each(|(&owner, row)| picks[owner as usize].push(row));
        for (target, picks) in self.targets.iter_mut().zip(picks).filter(|(_, picks)| !picks.is_empty()) {
            let is_all = picks.len() == rows.len();
            target.gathered.push(if is_all { rows.clone() } else { rows.take(&UInt32Array::from(picks))? });
        }
        Ok(())
    }

    /// Notes what holds for all rows that are added from now on, here and later in the chain.
    pub fn set_bounds(&mut self, bounds: &[Time]) {
        self.bounds[0] = bounds.iter().copied().map(Instant).collect();
    }

    /// Sends what has gathered. At the end of a chain, every task that waits for it learns its last bounds.
    pub fn flush(&mut self) -> Result<()> {
        self.send(self.ticket.is_last)
    }

    fn send(&mut self, ends_chain: bool) -> Result<()> {
        let (is_back, count) = (matches!(self.stage.route, Route::Back), self.targets.len());
        let [latest, earlier] = self.bounds.clone();
        for index in 0..count {
            let gathered = std::mem::take(&mut self.targets[index].gathered);
            let to = if matches!(self.stage.route, Route::All) { 0..count } else { index..index + 1 };
            let mut packets = portions(gathered, BATCH_ROWS).into_iter().peekable();
            while let Some(rows) = packets.next() {
                let rows = Delta::concat(&rows)?;
                let (body, first) = (body_of(&rows)?, is_back.then(|| positions(&rows)[0] as u64));
                let bounds = if is_back {
                    &earlier[..]
                } else if packets.peek().is_none() {
                    &latest[..]
                } else {
                    &[]
                };
                to.clone().try_for_each(|to| self.send_rows(to, first, bounds, &body))?;
            }
        }
        if ends_chain {
            // Rows that come back make one chain, which only its last task ends.
            (if is_back { count - 1 } else { 0 }..count).try_for_each(|to| self.send_rows(to, None, &latest, &[]))?;
        }
        (self.gathered, self.bounds[1]) = (0, latest);
        Ok(())
    }

    fn send_rows(&mut self, to: usize, first: Option<u64>, bounds: &[Instant], body: &[u8]) -> Result<()> {
        self.bytes += self.send_packet(to, Label::Rows(Rows { first, bounds: bounds.to_vec() }), body)?;
        Ok(())
    }

    /// Gives the packet's size.
    fn send_packet(&mut self, to: usize, label: Label, body: &[u8]) -> Result<u64> {
        let target = &mut self.targets[to];
        let packet = pack(target.route, &Envelope { sender: self.sender, number: target.packets, label }, body)?;
        let size = packet.column(1).as_binary::<i64>().value_data().len();
        target.packets += 1;
        (self.post)(packet).map(|()| size as u64)
    }

    /// Sends a packet on its way to the client.
    pub fn pass_on(&mut self, label: Label, body: &[u8]) -> Result<()> {
        self.send_packet(self.own_target(), label, body).map(drop)
    }

    /// Tells every target that it has had all.
    pub fn close(mut self) -> Result<()> {
        (0..self.targets.len()).try_for_each(|to| self.send_packet(to, Label::End(to), &[]).map(drop))
    }
}
