//! Hides the passwords that a statement spells out in a connector's options, wherever the statement is shown or saved.

use std::borrow::Cow;
use std::ops::Range;

use tailrace_sql::{Location, Span, WithOption};

/// These bound the search. No password is longer, and no script has more.
const MOST_BYTES: usize = 4096;
const MOST_PLACES: usize = 10_000;

/// `sql` with a star for each character of such a password, so that places in it stay true. `${NAME}` is left.
pub fn masked(sql: &str) -> Cow<'_, str> {
    let lower = sql.to_ascii_lowercase();
    if !lower.contains("connector") {
        return sql.into();
    }
    let ends = |word: &'static str| lower.match_indices(word).take(MOST_PLACES).map(|(at, word)| at + word.len());
    let in_urls = ends("://").filter_map(|end| in_url(sql, end));
    let named = ends("password").filter_map(|end| after_name(&sql[..sql.floor_char_boundary(end + MOST_BYTES)], end));
    let mut hidden = vec![false; sql.len()];
    for place in in_urls.chain(named).filter(|place| !is_variable(&sql[place.clone()])) {
        hidden[place].fill(true);
    }
    if !hidden.contains(&true) {
        return sql.into();
    }
    sql.char_indices().map(|(at, letter)| if hidden[at] && letter != '\n' { '*' } else { letter }).collect()
}

pub fn spells_out_password(option: &WithOption) -> bool {
    let is_masked = || {
        let alone = format!("connector {} = '{}'", option.key, option.text.replace('\'', "''"));
        masked(&alone) != alone
    };
    (option.key == "url" || option.key.ends_with("password")) && is_masked()
}

/// `text`, which begins at `next` in its script, with `'***'` in the place of each of the `hidden` values.
pub fn without<'a>(text: &'a str, mut next: Location, hidden: &'a [Span]) -> impl Iterator<Item = char> + 'a {
    text.chars().flat_map(move |character| {
        let at = next;
        next = if character == '\n' { Location::new(at.line + 1, 1) } else { Location::new(at.line, at.column + 1) };
        let secret = hidden.iter().find(|span| span.start <= at && at < span.end);
        let mask = if secret.is_some_and(|span| span.start == at) { "'***'" } else { "" };
        mask.chars().chain(secret.is_none().then_some(character))
    })
}

fn is_variable(value: &str) -> bool {
    value.strip_prefix("${").and_then(|rest| rest.strip_suffix('}')).is_some_and(|name| !name.contains('}'))
}

/// From `start` to the end of the SQL string that it is in.
fn rest_of_string(sql: &str, start: usize) -> &str {
    let rest = &sql[start..sql.floor_char_boundary(start + MOST_BYTES)];
    let mut quotes = rest.match_indices('\'').map(|(at, _)| at).peekable();
    while let Some(at) = quotes.next() {
        if quotes.next_if_eq(&(at + 1)).is_none() {
            return &rest[..at];
        }
    }
    rest
}

/// The password of `user:password@host`, which begins at `start`.
fn in_url(sql: &str, start: usize) -> Option<Range<usize>> {
    let (credentials, _) = rest_of_string(sql, start).rsplit_once('@')?;
    Some(start + credentials.find(':')? + 1..start + credentials.len())
}

/// The value after a name that ends at `end`: an option's `= 'value'`, or `=value` within an option's text.
fn after_name(sql: &str, end: usize) -> Option<Range<usize>> {
    let after_key = sql[end..].strip_prefix(['\'', '"']).unwrap_or(&sql[end..]).trim_start();
    let value = after_key.strip_prefix('=').map(str::trim_start);
    let start = sql.len() - value.unwrap_or(after_key).len();
    let length = match sql[start..].strip_prefix("''") {
        // Quoted within an option's text.
        Some(quoted) if quoted.starts_with(|letter: char| !", )".contains(letter)) => quoted.find("''")? + 4,
        _ if sql[start..].starts_with('\'') => {
            return Some(start + 1..start + 1 + rest_of_string(sql, start + 1).len());
        }
        _ => value.and(rest_of_string(sql, start).split(['&', ' ', '\n']).next())?.len(),
    };
    Some(start..start + length)
}

#[cfg(test)]
mod tests {
    use super::masked;

    #[test]
    fn passwords_are_starred_and_all_else_is_kept() {
        for (options, expected) in [
            ("url = 'postgresql://ann:s''é@cret@host:1/db'", "url = 'postgresql://ann:*********@host:1/db'"),
            (
                "url = 'postgresql://host/db?password=abc&user=ann'",
                "url = 'postgresql://host/db?password=***&user=ann'",
            ),
            ("url = 'host=h password=abc'", "url = 'host=h password=***'"),
            ("url = 'password=''a c'' host=h'", "url = 'password=******* host=h'"),
            ("'sasl.password' = 'a''c', PASSWORD 'abc'", "'sasl.password' = '****', PASSWORD '***'"),
            ("url = 'postgresql://ann:${KEY}@host', password = '${KEY}'", ""),
            ("url = 'postgresql://ann@host:1', password = '', key = 'a@b'", ""),
        ] {
            let statement = |options| format!("CREATE TABLE t WITH (connector = 'postgres', {options})");
            assert_eq!(masked(&statement(options)), statement(if expected.is_empty() { options } else { expected }));
        }
        assert_eq!(masked("SELECT 1 WHERE password = 'abc'"), "SELECT 1 WHERE password = 'abc'");
    }
}
