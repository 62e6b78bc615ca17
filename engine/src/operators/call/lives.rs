//! `TTL`: a key that has been quiet for too long starts a new life.
//!
//! Each life has a state slot of its own, so a batch in which a key lives several times is still processed whole.

use arrow::array::Int64Array;

use crate::state::{ABSENT, Timers};

/// The `latest` of a life that has had no event time yet, and so cannot end.
const NO_TIME: i64 = i64::MIN;

#[derive(Debug, Clone, Copy)]
struct Life {
    /// Its greatest event time.
    latest: i64,
    state: u32,
    /// Whether `expiries` has its one entry for the key.
    watched: bool,
}

const UNBORN: Life = Life { latest: NO_TIME, state: ABSENT, watched: false };

#[derive(Debug, Default)]
pub struct Lives {
    ttl: i64,
    /// By key slot.
    lives: Vec<Life>,
    /// The key slot of each state slot.
    keys: Vec<u32>,
    free_states: Vec<u32>,
    expiries: Timers,
}

impl Lives {
    pub fn new(ttl: i64) -> Self {
        Self { ttl, ..Self::default() }
    }

    /// Turns the rows' key slots into state slots. Returns the states whose lives ended on the way, to be
    /// [released](Self::release) once the rows are processed.
    pub fn enter(&mut self, slots: &mut [u32], times: &Int64Array, watermarks: Option<&[i64]>) -> Vec<u32> {
        let keys = slots.iter().max().map_or(0, |&last| last as usize + 1);
        self.lives.resize(keys.max(self.lives.len()), UNBORN);
        let mut ended = Vec::new();
        for (row, (slot, time)) in slots.iter_mut().zip(times).enumerate() {
            let (key, time) = (*slot, time.unwrap_or(NO_TIME));
            let life = &mut self.lives[key as usize];
            let now = watermarks.map_or(time, |watermarks| time.max(watermarks[row]));
            if life.latest != NO_TIME && now > life.latest.saturating_add(self.ttl) {
                ended.push(life.state);
                (life.state, life.latest) = (ABSENT, NO_TIME);
            }
            if life.state == ABSENT {
                life.state = self.free_states.pop().unwrap_or_else(|| {
                    self.keys.push(key);
                    self.keys.len() as u32 - 1
                });
                self.keys[life.state as usize] = key;
            }
            life.latest = life.latest.max(time);
            if !life.watched && life.latest != NO_TIME {
                life.watched = true;
                self.expiries.set(life.latest.saturating_add(self.ttl), key);
            }
            *slot = life.state;
        }
        ended
    }

    /// Ends the lives that no row from `bound` on can continue. Returns their key slots and state slots.
    pub fn expire(&mut self, bound: i64) -> (Vec<u32>, Vec<u32>) {
        let mut expired = (Vec::new(), Vec::new());
        for (_, key) in self.expiries.due(bound, usize::MAX) {
            let life = &mut self.lives[key as usize];
            let expiry = life.latest.saturating_add(self.ttl);
            if life.latest == NO_TIME {
                life.watched = false;
            } else if expiry < bound || bound == i64::MAX {
                expired.extend([(key, std::mem::replace(life, UNBORN).state)]);
            } else {
                self.expiries.set(expiry, key);
            }
        }
        expired
    }

    pub fn release(&mut self, states: &[u32]) {
        self.free_states.extend(states);
    }

    /// One more than the greatest state slot.
    pub fn states(&self) -> usize {
        self.keys.len()
    }

    pub fn key_of(&self, state: u32) -> u32 {
        self.keys[state as usize]
    }

    /// The state slots and greatest event times of `keys`.
    pub fn read(&self, keys: &[u32]) -> (Vec<u32>, Int64Array) {
        let lives = || keys.iter().map(|&key| self.lives[key as usize]);
        (
            lives().map(|life| life.state).collect(),
            lives().map(|life| (life.latest != NO_TIME).then_some(life.latest)).collect(),
        )
    }

    pub fn bytes(&self) -> usize {
        size_of::<Life>() * self.lives.capacity()
            + 4 * (self.keys.capacity() + self.free_states.capacity())
            + self.expiries.bytes()
    }
}
