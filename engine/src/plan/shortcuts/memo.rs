//! Remembers where a search ended in each recent text, as the values of a column often repeat.

use foldhash::HashMap;

const MOST_BYTES: usize = 3 << 20;
/// About what an entry takes besides its text.
const ENTRY_BYTES: usize = 64;

type Found = Option<(usize, usize)>;

#[derive(Default)]
pub struct Memo {
    found: HashMap<Box<str>, Found>,
    bytes: usize,
    hits: usize,
    /// How many more texts are searched without it, after it has filled up with little use.
    rest: usize,
}

impl Memo {
    #[inline]
    pub fn get(&mut self, text: &str, search: impl FnOnce() -> Found) -> Found {
        if self.rest > 0 || text.len() > MOST_BYTES / 1024 {
            self.rest = self.rest.saturating_sub(1);
            return search();
        }
        if let Some(&found) = self.found.get(text) {
            self.hits += 1;
            return found;
        }
        if self.bytes > MOST_BYTES {
            *self =
                Self { rest: if self.hits < self.found.len() { 16 * self.found.len() } else { 0 }, ..Self::default() };
        }
        let found = search();
        self.bytes += ENTRY_BYTES + text.len();
        self.found.insert(text.into(), found);
        found
    }
}
