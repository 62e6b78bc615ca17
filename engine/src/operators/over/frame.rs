//! Frames: which rows of its partition each row's function sees.

use std::collections::VecDeque;

use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{WindowFrame, WindowFrameBound, WindowFrameUnits};

use crate::state::{Cell, RowStore, SortKey};
use crate::time::{DAY, Time, Unit};

/// Where a frame starts or ends, inclusive, relative to its row.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Edge {
    Unbounded,
    Rows(i64),
    /// The first or last row that the order leaves equal.
    Peers,
    /// In ticks of the order's only column, an ascending timestamp.
    Time(i64),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Frame {
    pub start: Edge,
    pub end: Edge,
}

/// Positions in a partition: `from..to`. It is empty, too, where `from` is greater. Neither ever goes back.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Span {
    pub from: i64,
    pub to: i64,
}

/// The rows of one partition that are still kept, in order.
#[derive(Clone, Copy)]
pub struct Part<'a> {
    pub key: u32,
    pub store: &'a RowStore,
    pub slots: &'a VecDeque<u32>,
    /// The position of the first of them.
    pub base: i64,
}

impl Part<'_> {
    #[inline]
    pub fn slot(&self, position: i64) -> u32 {
        self.slots[(position - self.base) as usize]
    }

    #[inline(always)]
    pub fn cell(&self, column: usize, position: i64) -> Cell<'_> {
        self.store.columns[column].get(self.slot(position))
    }

    /// The event time, which `order` begins with.
    #[inline(always)]
    pub fn time(&self, order: &[SortKey], position: i64) -> i64 {
        if let Cell::Word(time) = self.cell(order[0].column, position) { time } else { i64::MAX }
    }

    #[inline]
    pub fn end(&self) -> i64 {
        self.base + self.slots.len() as i64
    }
}

/// The length of an interval that has no months, which have none.
fn nanoseconds(interval: &ScalarValue) -> Option<Time> {
    match interval {
        ScalarValue::IntervalMonthDayNano(Some(length)) if length.months == 0 => {
            Some(Time::from(length.days) * DAY + Time::from(length.nanoseconds))
        }
        _ => None,
    }
}

impl Frame {
    /// `None` for the frames that only DataFusion can measure. `time` is the type of an ascending timestamp order.
    pub fn new(frame: &WindowFrame, time: Option<&DataType>) -> Option<Self> {
        let edge = |bound: &WindowFrameBound, round: fn(Unit, Time) -> i64| {
            let (distance, sign) = match bound {
                WindowFrameBound::CurrentRow if frame.units == WindowFrameUnits::Rows => return Some(Edge::Rows(0)),
                WindowFrameBound::CurrentRow => return Some(Edge::Peers),
                WindowFrameBound::Preceding(distance) => (distance, -1),
                WindowFrameBound::Following(distance) => (distance, 1),
            };
            match (frame.units, distance) {
                _ if distance.is_null() => Some(Edge::Unbounded),
                (WindowFrameUnits::Rows, ScalarValue::UInt64(Some(rows))) => {
                    Some(Edge::Rows(sign * i64::try_from(*rows).unwrap_or(i64::MAX)))
                }
                (WindowFrameUnits::Range, _) => {
                    Some(Edge::Time(round(Unit::of(time?), Time::from(sign) * nanoseconds(distance)?)))
                }
                _ => None,
            }
        };
        Some(Self { start: edge(&frame.start_bound, Unit::ceil)?, end: edge(&frame.end_bound, Unit::floor)? })
    }

    pub fn is_timed(&self) -> bool {
        matches!(self.start, Edge::Time(_)) || matches!(self.end, Edge::Time(_))
    }

    /// The frame of the row at `position`, found from that of the row before it.
    #[inline]
    pub fn span(&self, part: &Part<'_>, order: &[SortKey], position: i64, before: Span) -> Span {
        let is_peer = |other: i64| part.store.compare(part.slot(other), part.slot(position), order).is_eq();
        let offset = |ticks: i64| part.time(order, position).saturating_add(ticks);
        let end = part.end();
        let from = match self.start {
            Edge::Unbounded => 0,
            Edge::Rows(rows) => position.saturating_add(rows).clamp(0, end),
            Edge::Peers => (before.from.max(part.base)..position).find(|&other| is_peer(other)).unwrap_or(position),
            Edge::Time(ticks) => {
                let first = offset(ticks);
                (before.from.max(part.base)..end).find(|&other| part.time(order, other) >= first).unwrap_or(end)
            }
        };
        let to = match self.end {
            Edge::Unbounded => end,
            Edge::Rows(rows) => position.saturating_add(rows).saturating_add(1).clamp(0, end),
            Edge::Peers => (before.to.max(position + 1)..end).find(|&other| !is_peer(other)).unwrap_or(end),
            Edge::Time(ticks) => {
                let last = offset(ticks);
                (before.to.max(part.base)..end).find(|&other| part.time(order, other) > last).unwrap_or(end)
            }
        };
        Span { from, to }
    }
}
