//! Damaged files give rows or an error, never a panic.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::*;
use crate::connectors::text::exercise;
use crate::error::Error;

const SAMPLES: [&str; 5] = [
    "ts,name,price\r\n2024-05-13T10:00:00.5+02:00,\"a \"\"b\"\"\nc\",1.5e3\r\n13 May 2024 3:04 PM,é,(1 234)\r\n",
    "Title\n\nd;v;w\n13.05.2024;1.234,5;'x'\n;;\n01.02.2024;-2;\"\\\"\"\nTotal;;1\n",
    "{\"a\": 1, \"b\": {\"c\": [1, 2.5, null], \"d\": \"\\u00e9\\ud83d\\ude00\"}}\n{\"A\": \"2024-05-13\", \"b\": {}}\n",
    "[\n {\"a\": [[true]], \"b\": \"}\\\"\"},\n {\"a\": [], \"b\": NaN}\n]\n",
    "a, b\n1, \"x, y\"\n2, z\n",
];

fn mutated(random: &mut StdRng) -> Vec<u8> {
    let mut bytes = SAMPLES.choose(random).unwrap().as_bytes().to_vec();
    for _ in 0..random.random_range(1..5) {
        let at = random.random_range(0..=bytes.len());
        let end = bytes.len().min(at + random.random_range(0..4));
        match random.random_range(0..8) {
            0 => bytes.truncate(at),
            1 => bytes.extend_from_within(at..),
            2 => bytes.insert(at, random.random()),
            _ => drop(bytes.splice(at..end, [*b"\"'\\,;\t\r\n {}[]:-.e09\0".choose(random).unwrap()])),
        }
    }
    bytes
}

#[test]
fn mutated_text_parses_the_same_wherever_it_is_cut() {
    let mut random = StdRng::seed_from_u64(2);
    let parsed = (0..1500).filter(|_| exercise(&mutated(&mut random)) > 0).count();
    assert!(parsed > 1000, "{parsed}");
}

#[test]
fn mutated_files_never_cause_an_internal_error() {
    let (mut random, folder) = (StdRng::seed_from_u64(3), Folder::new());
    for _ in 0..300 {
        let mut bytes = mutated(&mut random);
        if random.random_bool(0.2) {
            bytes = gzip(&String::from_utf8_lossy(&bytes));
            let at = random.random_range(0..bytes.len());
            bytes[at] ^= 1;
        }
        folder.write("a", &bytes);
        assert!(!matches!(folder.try_rows(), Err(Error::Internal(_))), "{}", bytes.escape_ascii());
    }
}

#[test]
fn long_mutated_text_parses_the_same_wherever_it_is_cut() {
    let mut random = StdRng::seed_from_u64(4);
    let mut lines = |_| {
        let mut bytes = "id,name,note\n".as_bytes().to_vec();
        bytes.extend("12345,\"a, \"\"b\"\"\",some words\r\n-7,,\"\"\n".repeat(130).bytes());
        for _ in 0..6 {
            let at = random.random_range(100..bytes.len());
            bytes[at] = *b"\"\\,\r\n \xff".choose(&mut random).unwrap();
        }
        exercise(&bytes)
    };
    assert!((0..15).map(&mut lines).sum::<usize>() > 1000);
}

/// Elements of every kind, which are mostly short.
fn snappy_elements(random: &mut StdRng) -> Vec<u8> {
    let (mut elements, mut total) = (vec![], 0);
    while total < 300 {
        let longest = *[4, 16, 64].choose(random).unwrap();
        let (mut length, offset) = (random.random_range(1..=longest), random.random_range(1..=total.max(1)));
        match if total == 0 { 0 } else { random.random_range(0..5) } {
            0 | 1 => {
                elements.extend(if length > 60 { vec![60 << 2, length - 1] } else { vec![(length - 1) << 2] });
                elements.extend((0..length).map(|_| random.random::<u8>()));
            }
            2 => {
                length = 4 + length % 8;
                elements.extend([((offset >> 8) as u8) << 5 | (length - 4) << 2 | 1, offset as u8]);
            }
            3 => elements.extend([(length - 1) << 2 | 2, offset as u8, (offset >> 8) as u8]),
            _ => elements.extend([(length - 1) << 2 | 3, offset as u8, (offset >> 8) as u8, 0, 0]),
        }
        total += usize::from(length);
    }
    [vec![total as u8 | 0x80, (total >> 7) as u8], elements].concat()
}

#[test]
fn mutated_snappy_decompresses_as_in_plain_code() {
    use crate::connectors::file::snappy::exercise;
    let (mut random, mut refused) = (StdRng::seed_from_u64(5), 0);
    for _ in 0..1500 {
        let mut bytes = snappy_elements(&mut random);
        assert!(exercise(&bytes));
        let at = random.random_range(0..bytes.len());
        bytes[at] = random.random();
        refused += usize::from(!exercise(&bytes));
        exercise(&bytes[..at]);
    }
    assert!(refused > 200, "{refused}");
}
