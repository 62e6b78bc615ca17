//! The earliest of the times that slots hold, without looking at them all.

use crate::state::{Slots, Timers, prefetch};

const NOTHING: i64 = i64::MAX;

#[derive(Default)]
pub struct Held {
    times: Vec<i64>,
    /// Also holds times that are no longer true, until they come to the front or outnumber the rest.
    timers: Timers,
    set_since_rebuilt: usize,
}

impl Held {
    #[inline]
    pub fn set(&mut self, slot: u32, time: i64) {
        if self.times.len() <= slot as usize {
            self.times.resize(slot as usize + 1, NOTHING);
        }
        self.times[slot as usize] = time;
        self.timers.set(time, slot);
        self.set_since_rebuilt += 1;
    }

    /// Notes that a slot which stays in use holds no time.
    #[inline]
    pub fn unset(&mut self, slot: u32) {
        self.times.get_mut(slot as usize).into_iter().for_each(|time| *time = NOTHING);
    }

    #[inline]
    pub fn prefetch(&self, slot: u32) {
        prefetch(&self.times, slot as usize);
    }

    /// The earliest time among the slots that are in use.
    pub fn earliest(&mut self, slots: &Slots) -> Option<i64> {
        if self.set_since_rebuilt > 4 * self.times.len() + 1024 {
            (self.timers, self.set_since_rebuilt) = Default::default();
            let held = slots.iter().filter_map(|slot| Some((*self.times.get(slot as usize)?, slot)));
            held.filter(|&(time, _)| time != NOTHING).for_each(|(time, slot)| self.timers.set(time, slot));
        }
        self.timers.earliest_wanted(|time, slot| slots.is_live(slot) && self.times[slot as usize] == time)
    }

    pub fn bytes(&self) -> usize {
        8 * self.times.capacity() + self.timers.bytes()
    }
}
