//! The slots that need another look, each once.

#[derive(Debug, Default)]
pub struct Touched {
    slots: Vec<u32>,
    is_listed: Vec<bool>,
}

impl Touched {
    #[inline]
    pub fn insert(&mut self, slot: u32) {
        if slot as usize >= self.is_listed.len() {
            self.is_listed.resize(slot as usize + 1, false);
        }
        if !std::mem::replace(&mut self.is_listed[slot as usize], true) {
            self.slots.push(slot);
        }
    }

    /// Has them come off in rising order, which is kinder to the cache, if they are so many that this is cheap.
    pub fn sort_if_many(&mut self) {
        let count = self.slots.len();
        if 16 * count > self.is_listed.len() {
            self.slots.push(0);
            let mut end = 0;
            for (slot, &is_listed) in self.is_listed.iter().enumerate().rev() {
                self.slots[end] = slot as u32;
                end += usize::from(is_listed);
            }
            self.slots.truncate(count);
        }
    }

    #[inline]
    pub fn pop(&mut self) -> Option<u32> {
        self.slots.pop().inspect(|&slot| self.is_listed[slot as usize] = false)
    }

    /// The slot that comes off after so many others.
    #[inline]
    pub fn ahead(&self, others: usize) -> Option<u32> {
        self.slots.iter().rev().nth(others).copied()
    }

    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }
}
