//! Chooses what a step reads: the partitions with the least watermark, since any other would only fill the state.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::{Pause, Scan, State};
use crate::error::Result;
use crate::plan::Kind;
use crate::runtime::AtEnd;
use crate::runtime::graph::Vertex;
use crate::time::{END, START, Time};

/// What is read of a partition before its watermark is known, while others wait.
const FIRST_ROWS: usize = 1024;

#[derive(Debug, Clone, Copy, Default)]
pub struct Intake {
    pub rows: usize,
    /// Some partition may have more soon.
    pub is_pending: bool,
    /// Some scans were not read, as their turn has not come.
    pub others_wait: bool,
}

/// For sources that will end. A join that no watermark bounds keeps the rows of each side for as long as the other is
/// open, so its larger side waits until the smaller has ended, and is then not kept at all.
pub fn put_small_sides_first(vertices: &mut [Vertex]) {
    // For each vertex, the scans beneath it.
    let mut beneath = Vec::<Vec<usize>>::new();
    for index in 0..vertices.len() {
        let vertex = &vertices[index];
        let mut sides: Vec<&Vec<usize>> = vertex.inputs.iter().map(|&input| &beneath[input]).collect();
        let own = vertex.scan().filter(|scan| !scan.spec.is_table).map(|_| index);
        let all = sides.iter().copied().flatten().copied().chain(own).collect();
        let scans = |side: &[usize]| side.iter().filter_map(|&scan| vertices[scan].scan()).collect::<Vec<_>>();
        // A source that does not know its size may be of any.
        let size = |scan: &Scan| u128::from(Some(scan.progress().1).filter(|&size| size > 0).unwrap_or(u64::MAX));
        sides.sort_by_key(|side| scans(side).into_iter().map(size).sum::<u128>());
        if let (Kind::Stateful(stateful), &[small, large]) = (&vertex.node.kind, &sides[..])
            && (stateful.spec.name(), &stateful.bounded_by) == ("join", &None)
            && let Some(last) = scans(small).iter().map(|scan| scan.turn).max()
        {
            for &scan in large {
                vertices[scan].scan_mut().into_iter().for_each(|scan| scan.turn += last + 1);
            }
        }
        beneath.push(all);
    }
}

/// Reads at most `most` rows in all, and moves the scans' watermarks. `step` counts the steps.
pub fn read(scans: &mut [&mut Scan], most: usize, step: usize, now: Time) -> Result<Intake> {
    scans.iter_mut().try_for_each(|scan| scan.refresh())?;
    let urgency = |scan: &Scan, partition: usize| match scan.delay {
        Some(_) => scan.partitions[partition].saved.watermark.bound().max(scan.watermark),
        // Streams without a watermark come first and last in turn, so that neither kind starves the other.
        None if step.is_multiple_of(2) => START,
        None => END,
    };
    let mut open = Vec::new();
    for (index, scan) in scans.iter().enumerate() {
        let is_open = |&partition: &usize| matches!(scan.partitions[partition].state, State::Active | State::Idle);
        open.extend((0..scan.partitions.len()).filter(is_open).map(|partition| (index, partition)));
    }
    if scans.iter().any(|scan| scan.at_end == AtEnd::Follow) && !open.is_empty() {
        // Equals take turns where the first of them might never run dry.
        let first = step / 2 % open.len();
        open.rotate_left(first);
    }
    let entry = |(rank, &(scan, partition)): (usize, &(usize, usize))| Reverse((urgency(scans[scan], partition), rank));
    let mut queue: BinaryHeap<_> = open.iter().enumerate().map(entry).collect();
    let mut intake = Intake::default();
    while intake.rows < most
        && let Some(Reverse((watermark, rank))) = queue.pop()
    {
        let (scan, partition) = (&mut *scans[open[rank].0], open[rank].1);
        let share = match (scan.delay, watermark) {
            _ if queue.is_empty() => most,
            (None, _) => most,
            (Some(_), START) => FIRST_ROWS,
            (Some(_), _) => most.div_ceil(4),
        };
        let (rows, pause) = scan.read(partition, share.min(most - intake.rows), now)?;
        intake.rows += rows;
        match pause {
            Pause::Enough => queue.push(Reverse((urgency(scan, partition), rank))),
            Pause::Pending => intake.is_pending = true,
            Pause::Drained => {}
        }
    }
    scans.iter_mut().for_each(|scan| scan.settle());
    move_idle(scans, now);
    Ok(intake)
}

/// An idle source keeps up with the others, or with the clock when all are idle.
fn move_idle(scans: &mut [&mut Scan], now: Time) {
    let ticking = scans.iter_mut().filter(|scan| scan.delay.is_some() && !scan.has_ended);
    let (mut idle, busy): (Vec<_>, Vec<_>) = ticking.partition(|scan| scan.is_idle());
    let reached = match busy.iter().map(|scan| scan.watermark).min() {
        Some(least) => {
            idle.iter_mut().for_each(|scan| scan.idle_from = None);
            least
        }
        None => idle.iter_mut().map(|scan| scan.drifted(now)).max().unwrap_or(START),
    };
    idle.into_iter().for_each(|scan| scan.raise(reached));
}
