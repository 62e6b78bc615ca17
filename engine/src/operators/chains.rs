//! A list of row slots for each key, which takes no allocation and loses any row in constant time.

use crate::state::ABSENT;

#[derive(Debug, Default)]
pub struct Chains {
    /// By key.
    heads: Vec<u32>,
    /// By slot: the one before and the one after.
    links: Vec<[u32; 2]>,
    /// Some list has had more than one slot.
    pub has_shared: bool,
}

impl Chains {
    /// Puts `slot` first in the list of `key`.
    #[inline]
    pub fn link(&mut self, key: u32, slot: u32) {
        if key as usize >= self.heads.len() {
            self.heads.resize(key as usize + 1, ABSENT);
        }
        if slot as usize >= self.links.len() {
            self.links.resize(slot as usize + 1, [ABSENT; 2]);
        }
        let next = std::mem::replace(&mut self.heads[key as usize], slot);
        self.links[slot as usize] = [ABSENT, next];
        if next != ABSENT {
            self.links[next as usize][0] = slot;
            self.has_shared = true;
        }
    }

    #[inline]
    pub fn unlink(&mut self, key: u32, slot: u32) {
        let [previous, next] = self.links[slot as usize];
        match previous {
            ABSENT => self.heads[key as usize] = next,
            previous => self.links[previous as usize][1] = next,
        }
        if next != ABSENT {
            self.links[next as usize][0] = previous;
        }
    }

    /// Makes `slots` the whole list of `key`.
    pub fn set(&mut self, key: u32, slots: &[u32]) {
        if let Some(head) = self.heads.get_mut(key as usize) {
            *head = ABSENT;
        }
        slots.iter().rev().for_each(|&slot| self.link(key, slot));
    }

    /// The first slot of `key`, or [`ABSENT`].
    #[inline]
    pub fn head(&self, key: u32) -> u32 {
        self.heads.get(key as usize).copied().unwrap_or(ABSENT)
    }

    #[inline]
    pub fn iter(&self, key: u32) -> impl Iterator<Item = u32> + '_ {
        let present = |slot: u32| (slot != ABSENT).then_some(slot);
        std::iter::successors(present(self.head(key)), move |&slot| present(self.links[slot as usize][1]))
    }

    pub fn bytes(&self) -> usize {
        4 * self.heads.capacity() + 8 * self.links.capacity()
    }
}
