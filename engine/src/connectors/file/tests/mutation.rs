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
