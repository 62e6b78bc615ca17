//! The end of a step for sessions: what it has changed, and what has closed.

use arrow::array::ArrayRef;

use super::SessionShard;
use super::timelines::{Closed, Span};
use crate::delta::BATCH_ROWS;
use crate::error::Result;
use crate::operators::aggregate::{Edit, Emitted};
use crate::time::timestamps;

/// What one span should show.
struct Report {
    span: u32,
    /// The time of the session's last row; `None` if no session begins with this span.
    last: Option<i64>,
    /// Where in the bank the session's state is.
    state: u32,
}

fn take_piece(slots: &mut Vec<u32>) -> Vec<u32> {
    slots.split_off(slots.len().saturating_sub(BATCH_ROWS))
}

impl SessionShard {
    #[inline]
    fn span(&self, slot: u32) -> &Span {
        &self.timelines.spans[slot as usize]
    }

    /// The session that is just this span.
    fn whole(&self, span: u32) -> Report {
        Report { span, last: Some(self.span(span).last), state: span }
    }

    /// Merges the states of spans that have become one.
    pub(super) fn absorb(&mut self, merges: &[Edit]) -> Result<()> {
        let source = |edit: &Edit| if let Edit::Merge { from, .. } = *edit { Some(from) } else { None };
        self.absorbed.extend(merges.iter().filter_map(source));
        self.bank.edit(merges)
    }

    /// The next piece of the step's output, which may be empty; `None` once all is out.
    pub(super) fn next(&mut self, bound: i64) -> Result<Option<Emitted>> {
        // Withdrawals come first, since the session that replaces one may have the same start.
        if !self.absorbed.is_empty() {
            let spans = take_piece(&mut self.absorbed);
            self.bank.clear(spans.iter().copied())?;
            let shown = spans.iter().filter(|&&span| self.shown.as_ref().is_some_and(|shown| shown.has(span)));
            let reports: Vec<_> = shown.map(|&span| Report { span, last: None, state: span }).collect();
            let withdrawn = self.report(&reports)?;
            self.free(&spans);
            return Ok(Some(withdrawn));
        }
        if !self.touched.is_empty() && self.timelines.rule.longest.is_some() {
            return self.cut_afresh().map(Some);
        }
        if !self.touched.is_empty() {
            let mut spans = take_piece(&mut self.touched);
            spans.iter().for_each(|&span| self.timelines.spans[span as usize].touched = false);
            spans.retain(|&span| !self.span(span).absorbed);
            return self.report(&spans.iter().map(|&span| self.whole(span)).collect::<Vec<_>>()).map(Some);
        }
        let Some(Closed { merges, sessions, keys }) = self.timelines.close(bound, BATCH_ROWS / 8) else {
            return Ok(None);
        };
        self.absorb(&merges)?;
        let unreported = if self.shown.is_none() { &sessions[..] } else { &[] };
        let rows = self.report(&unreported.iter().map(|&span| self.whole(span)).collect::<Vec<_>>())?;
        self.bank.clear(sessions.iter().copied())?;
        self.free(&sessions);
        self.keys.remove_all(&keys);
        Ok(Some(rows))
    }

    fn free(&mut self, spans: &[u32]) {
        self.shown.iter_mut().for_each(|shown| shown.forget(spans));
        self.timelines.free(spans);
    }

    /// The rows of `reports` or, where changes are emitted, how they differ from what was shown.
    fn report(&mut self, reports: &[Report]) -> Result<Emitted> {
        if reports.is_empty() {
            return Ok(Emitted { columns: Vec::new(), rows: 0, weights: Vec::new() });
        }
        let time = self.schema.field(self.keys.width()).data_type();
        let starts = reports.iter().map(|report| self.span(report.span).first).collect();
        let ends = reports.iter().map(|report| report.last.map_or(0, |last| last + self.timelines.rule.gap)).collect();
        let mut values: Vec<ArrayRef> = [starts, ends].map(|ticks: Vec<i64>| timestamps(time, ticks, None)).into();
        let spans: Vec<u32> = reports.iter().map(|report| report.span).collect();
        let states: Vec<u32> = reports.iter().map(|report| report.state).collect();
        values.extend(self.bank.read(&states)?);
        self.timelines.slots.touch_all(&spans);
        let keys = |spans: &[u32]| self.keys.read(&self.timelines.keys_of(spans));
        match &mut self.shown {
            Some(shown) => shown.replace(&spans, &values, |row| reports[row].last.is_some(), keys),
            None => Ok(Emitted { columns: [keys(&spans)?, values].concat(), rows: spans.len(), weights: Vec::new() }),
        }
    }

    /// Reports sessions of a longest duration: from the one before a key's first touched span until, past its last,
    /// a session begins where one began before.
    fn cut_afresh(&mut self) -> Result<Emitted> {
        let mut touched = std::mem::take(&mut self.touched);
        touched.sort_unstable_by_key(|&span| (self.span(span).key, self.span(span).first));
        self.timelines.keys_of(&touched).into_iter().for_each(|key| self.timelines.list(key));
        let is_shown = |span: u32| self.shown.as_ref().is_some_and(|shown| shown.has(span));
        let (base, rule) = (self.timelines.slots.end() as u32, self.timelines.rule);
        let (mut reports, mut merges, mut scratch, mut done) = (Vec::new(), Vec::new(), base, 0);
        for of_key in touched.chunk_by(|&left, &right| self.span(left).key == self.span(right).key) {
            if reports.len() >= BATCH_ROWS {
                break;
            }
            done += of_key.len();
            let (&Span { key, first: earliest, .. }, latest) =
                (self.span(of_key[0]), self.span(of_key[of_key.len() - 1]).first);
            let from = |time: i64| self.timelines.split(key, time);
            let start = from(earliest).0.find(|&span| is_shown(span)).map_or(earliest, |span| self.span(span).first);
            let mut spans = from(start).1.peekable();
            while let Some(head) = spans.next_if(|&span| self.span(span).first <= latest || !is_shown(span)) {
                let (&Span { first, mut last, .. }, mut state) = (self.span(head), head);
                while let Some(span) = spans.next_if(|&span| self.span(span).first <= rule.reach(first, last)) {
                    if state == head {
                        (state, scratch) = (scratch, scratch + 1);
                        merges.push(Edit::Merge { into: state, from: head });
                    }
                    merges.push(Edit::Merge { into: state, from: span });
                    last = self.span(span).last;
                    reports.extend(is_shown(span).then_some(Report { span, last: None, state: span }));
                }
                reports.push(Report { span: head, last: Some(last), state });
            }
        }
        self.touched = touched.split_off(done);
        touched.iter().for_each(|&span| self.timelines.spans[span as usize].touched = false);
        self.bank.grow(scratch as usize);
        self.bank.edit(&merges)?;
        let changes = self.report(&reports)?;
        self.bank.clear(base..scratch)?;
        Ok(changes)
    }
}
