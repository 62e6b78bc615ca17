//! Sizes in text: `512MB`, `1.5 GiB`.

/// Reads a size above zero, such as `512MB` or `1.5 GiB`, in bytes. Either spelling counts in powers of 1024.
pub fn parse_size(text: &str) -> Option<u64> {
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let prefix = unit.strip_suffix("ib").or(unit.strip_suffix('b')).unwrap_or(unit);
    let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == prefix)?;
    let bytes = number.trim().parse::<f64>().ok()? * 1024_f64.powi(power as i32);
    (1.0..u64::MAX as f64).contains(&bytes).then_some(bytes as u64)
}
