//! Finds a few given bytes in text, many places at a time.

use super::cells::matches;

/// How much text is searched at once. Its marks stay in the nearest cache.
const STRETCH: usize = 4096;
/// How many places are written without asking whether there are as many.
const BURST: usize = 8;

/// Every place in a text that holds one of four bytes, in order.
pub struct Marks<'a> {
    text: &'a [u8],
    needles: [u8; 4],
    searched: usize,
    places: Box<[u32; 2 * STRETCH]>,
    next: usize,
    count: usize,
}

impl<'a> Marks<'a> {
    pub fn new(text: &'a [u8], needles: [u8; 4]) -> Self {
        Self { text, needles, searched: 0, places: Box::new([0; _]), next: 0, count: 0 }
    }

    /// The next place and its byte.
    #[inline(always)]
    pub fn next(&mut self) -> Option<(usize, u8)> {
        if self.next == self.count {
            self.search()?;
        }
        let place = self.places[self.next % self.places.len()] as usize;
        self.next += 1;
        Some((place, self.text[place]))
    }

    /// Passes over the places before `place`, which is after all those given so far.
    #[inline]
    pub fn skip_to(&mut self, place: usize) {
        while self.next < self.count && (self.places[self.next] as usize) < place {
            self.next += 1;
        }
        self.searched = self.searched.max(place);
    }

    #[inline(never)]
    fn search(&mut self) -> Option<()> {
        (self.next, self.count) = (0, 0);
        while self.count == 0 && self.searched < self.text.len() {
            #[cfg(target_arch = "x86_64")]
            if is_x86_feature_detected!("avx2")
                && is_x86_feature_detected!("bmi1")
                && is_x86_feature_detected!("popcnt")
            {
                // SAFETY: the processor has these instructions.
                unsafe { self.search_with_avx2() };
                continue;
            }
            self.search_portably();
        }
        (self.count > 0).then_some(())
    }

    fn search_portably(&mut self) {
        let needles = self.needles;
        self.search_stretch(|bytes| {
            bytes.as_chunks().0.iter().rfold(0, |bits, part| bits << 16 | u64::from(matches(part, needles)))
        });
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,bmi1,popcnt")]
    fn search_with_avx2(&mut self) {
        use std::arch::x86_64::*;
        let [a, b, c, d] = self.needles;
        let (a, b) = (_mm256_set1_epi8(a as i8), _mm256_set1_epi8(b as i8));
        let (c, d) = (_mm256_set1_epi8(c as i8), _mm256_set1_epi8(d as i8));
        let half = |bytes: &[u8]| {
            // SAFETY: the slice has the 32 bytes that are loaded.
            let bytes = unsafe { _mm256_loadu_si256(bytes[..32].as_ptr().cast()) };
            let first = _mm256_or_si256(_mm256_cmpeq_epi8(bytes, a), _mm256_cmpeq_epi8(bytes, b));
            let second = _mm256_or_si256(_mm256_cmpeq_epi8(bytes, c), _mm256_cmpeq_epi8(bytes, d));
            u64::from(_mm256_movemask_epi8(_mm256_or_si256(first, second)) as u32)
        };
        self.search_stretch(|bytes| half(bytes) | half(&bytes[32..]) << 32);
    }

    /// `bits_of` gives a bit for each byte that is a needle.
    #[inline(always)]
    fn search_stretch(&mut self, bits_of: impl Fn(&[u8; 64]) -> u64) {
        let (text, mut start, mut count) = (self.text, self.searched, 0);
        self.searched = text.len().min(start + STRETCH);
        let (lines, rest) = text[start..self.searched].as_chunks();
        for line in lines {
            let mut bits = bits_of(line);
            let (mut at, end) = (count, count + bits.count_ones() as usize);
            loop {
                for place in &mut self.places[at..at + BURST] {
                    *place = start as u32 + bits.trailing_zeros();
                    bits &= bits.wrapping_sub(1);
                }
                at += BURST;
                if at >= end {
                    break;
                }
            }
            (start, count) = (start + line.len(), end);
        }
        for (at, _) in rest.iter().enumerate().filter(|(_, byte)| self.needles.contains(byte)) {
            self.places[count] = (start + at) as u32;
            count += 1;
        }
        self.count = count;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_search_finds_every_needle() {
        let byte =
            |at: usize| b"ab,\n\"cdefg\r\xff\0"[if (at / 1000).is_multiple_of(3) { 2 } else { at * at / 7 % 13 }];
        let (text, needles) = (Vec::from_iter((0..3 * STRETCH + 77).map(byte)), *b",\n\r\"");
        let expected = Vec::from_iter(text.iter().copied().enumerate().filter(|(_, byte)| needles.contains(byte)));
        let (mut best, mut portable) = (Marks::new(&text, needles), Marks::new(&text, needles));
        portable.search_portably();
        assert_eq!(Vec::from_iter(std::iter::from_fn(|| best.next())), expected);
        assert_eq!(Vec::from_iter(std::iter::from_fn(|| portable.next())), expected);
        let in_words = crate::connectors::text::cells::matches_in_words;
        assert!(text.as_chunks().0.iter().all(|part| matches(part, needles) == in_words(part, needles)));
    }
}
