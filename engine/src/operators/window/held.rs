//! The earliest of the times that slots hold, without looking at them all.

use crate::state::{Slots, Timers};

#[derive(Default)]
pub(super) struct Held {
    times: Vec<i64>,
    /// Also holds times that are no longer true, until they come to the front or outnumber the rest.
    timers: Timers,
    set_since_rebuilt: usize,
}

impl Held {
    /// Must be called for every slot that is in use.
    #[inline]
    pub fn set(&mut self, slot: u32, time: i64) {
        if self.times.len() <= slot as usize {
            self.times.resize(slot as usize + 1, 0);
        }
        self.times[slot as usize] = time;
        self.timers.set(time, slot);
        self.set_since_rebuilt += 1;
    }

    /// The earliest time among the slots that are in use.
    pub fn earliest(&mut self, slots: &Slots) -> Option<i64> {
        if self.set_since_rebuilt > 4 * self.times.len() + 1024 {
            (self.timers, self.set_since_rebuilt) = Default::default();
            slots.iter().for_each(|slot| self.timers.set(self.times[slot as usize], slot));
        }
        self.timers.earliest_wanted(|time, slot| slots.is_live(slot) && self.times[slot as usize] == time)
    }

    pub fn bytes(&self) -> usize {
        8 * self.times.capacity() + self.timers.bytes()
    }
}
