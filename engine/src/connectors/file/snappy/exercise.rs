//! Puts any bytes through the decompressor and through plain code, for the fuzzer and the mutation test.

/// Panics if the two differ. Returns whether the bytes were valid.
pub fn exercise(bytes: &[u8]) -> bool {
    let expected = plainly(bytes);
    assert_eq!(super::decompress(b"", bytes), expected, "{}", bytes.escape_ascii());
    expected.is_some()
}

fn plainly(mut input: &[u8]) -> Option<Vec<u8>> {
    let number = |bytes: &[u8], bits: u32| {
        bytes.iter().rfold(0, |sum, &byte| sum << bits | usize::from(byte) & ((1 << bits) - 1))
    };
    let header = input.iter().take(5).position(|&byte| byte < 0x80)? + 1;
    let (total, mut output) = (number(input.split_off(..header)?, 7), Vec::new());
    while let Some(&tag) = input.split_off_first() {
        let upper = usize::from(tag >> 2);
        let (length, offset) = match tag & 3 {
            0 => {
                let length = if upper < 60 { upper } else { number(input.split_off(..upper - 59)?, 8) };
                output.extend_from_slice(input.split_off(..length + 1)?);
                continue;
            }
            1 => (upper % 8 + 4, upper / 8 * 256 + number(input.split_off(..1)?, 8)),
            2 => (upper + 1, number(input.split_off(..2)?, 8)),
            _ => (upper + 1, number(input.split_off(..4)?, 8)),
        };
        for _ in 0..length {
            output.push(*output.get(output.len().checked_sub(offset)?)?);
        }
    }
    (output.len() == total).then_some(output)
}
