//! Functions of a text column whose values repeat, evaluated once for each value.
//!
//! The rows that had one entry of a Parquet dictionary have the same view, so no text needs to be looked at.

use std::hint::select_unpredictable;
use std::sync::Arc;

use arrow::array::{Array, AsArray, UInt32Array};
use arrow::compute::take;

use super::Kernel;

const PLACES: usize = 16_384;
/// So many rows show whether views repeat. A smaller batch is not worth the search.
const SAMPLE: usize = 512;

pub fn once_a_value() -> Kernel {
    Arc::new(|texts, plain| {
        let views = texts.as_string_view().views();
        let found = match texts.nulls() {
            None => distinct(views.len(), |row| views[row]),
            // No text is as long as this view would say.
            Some(nulls) => distinct(views.len(), |row| if nulls.is_valid(row) { views[row] } else { u128::MAX }),
        };
        let Some([firsts, numbers]) = found.map(|found| found.map(UInt32Array::from)) else { return Ok(None) };
        Ok(Some(take(&plain(take(texts, &firsts, None)?)?, &numbers, None)?))
    })
}

/// A row for each view, now and then several, and for every row the number of one of those that has its view.
fn distinct(rows: usize, view_of: impl Fn(usize) -> u128) -> Option<[Vec<u32>; 2]> {
    if rows < SAMPLE {
        return None;
    }
    let (mut firsts, mut numbers, mut places) = (vec![0; rows], vec![0; rows], vec![0_u32; PLACES]);
    let mut count = 1;
    for (row, number) in numbers.iter_mut().enumerate().skip(1) {
        if row == SAMPLE - 1 && 4 * count > 3 * SAMPLE {
            return None;
        }
        let view = view_of(row);
        let hash = (view as u64 ^ ((view >> 64) as u64).rotate_left(17)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let place = &mut places[(hash >> (64 - PLACES.ilog2())) as usize];
        let is_known = view_of(firsts[*place as usize] as usize) == view;
        firsts[count] = row as u32;
        *place = select_unpredictable(is_known, *place, count as u32);
        *number = *place;
        count += usize::from(!is_known);
    }
    firsts.truncate(count);
    Some([firsts, numbers])
}
