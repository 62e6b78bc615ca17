//! Limits on a text's size and depth, checked on its tokens before any tree exists to overflow a stack.

use sqlparser::keywords::Keyword as K;
use sqlparser::tokenizer::{Span, Token, TokenWithSpan};

use crate::error::{ParseError, Result};

/// The most bytes in one text.
pub const MAX_BYTES: usize = 16 << 20;
/// The most brackets and `CASE` expressions inside one another.
pub const MAX_NESTING: usize = 64;
/// The most operators, joins, set operations and `WITH` queries stacked on one another. Lists do not count.
pub const MAX_DEPTH: usize = 1000;
/// The most subqueries in expressions inside one another. Each doubles the time that DataFusion takes to plan.
pub const MAX_SUBQUERY_NESTING: usize = 12;
/// The most streaming clauses in one statement.
pub const MAX_CLAUSES: usize = 256;

/// What has been counted inside one pair of brackets, or one `CASE`.
#[derive(Default)]
struct Level {
    is_case: bool,
    in_from: bool,
    /// Joins and the like, which stack up across commas.
    links: usize,
    /// `AND` and `OR` in the current list item.
    connectives: usize,
    /// Other operators since the last connective.
    operators: usize,
    /// The deepest brackets since the last connective.
    inner: usize,
    /// The deepest finished operand of a connective in the current item.
    deepest_operand: usize,
    deepest_item: usize,
}

impl Level {
    /// An upper bound on the depth of the tree so far.
    fn depth(&self) -> usize {
        self.links + self.deepest_item.max(self.connectives + self.deepest_operand.max(self.operators + self.inner))
    }

    fn end_operand(&mut self) {
        self.deepest_operand = self.deepest_operand.max(self.operators + self.inner);
        (self.operators, self.inner) = (0, 0);
    }

    fn end_item(&mut self) {
        self.deepest_item = self.depth() - self.links;
        (self.connectives, self.operators, self.inner, self.deepest_operand) = (0, 0, 0, 0);
    }

    fn count(&mut self, token: &Token, next: Option<&Token>) {
        match token {
            Token::Comma => {
                self.end_item();
                self.links += usize::from(self.in_from);
            }
            Token::Word(word) => self.count_word(word.keyword, next),
            Token::VerticalBarRightAngleBracket => self.links += 1,
            Token::Number(..) | Token::SingleQuotedString(_) | Token::Placeholder(_) | Token::Period => {}
            _ => self.operators += 1,
        }
    }

    fn count_word(&mut self, keyword: K, next: Option<&Token>) {
        let next_keyword = match next {
            Some(Token::Word(word)) => word.keyword,
            _ => K::NoKeyword,
        };
        match keyword {
            K::AND | K::OR => {
                self.end_operand();
                self.connectives += 1;
            }
            K::WHEN if self.is_case => self.end_item(),
            K::UNION | K::INTERSECT | K::EXCEPT | K::MINUS | K::JOIN | K::CALL => {
                self.end_item();
                self.links += 1;
            }
            K::AS if next == Some(&Token::LParen) => self.links += 1,
            K::ARRAY | K::STRUCT | K::MAP if next == Some(&Token::Lt) => self.links += 1,
            K::FROM => self.in_from = true,
            K::SELECT | K::WHERE => self.in_from = false,
            K::GROUP | K::ORDER if next_keyword == K::BY => self.in_from = false,
            K::IS | K::IN | K::NOT | K::BETWEEN | K::LIKE | K::ILIKE | K::RLIKE | K::REGEXP | K::SIMILAR => {
                self.operators += 1;
            }
            K::AT | K::XOR | K::DIV | K::OVERLAPS | K::MATCH | K::MEMBER | K::OPERATOR | K::INTERVAL | K::PRIOR => {
                self.operators += 1;
            }
            _ => {}
        }
    }
}

/// Checks nesting and depth, and returns the greatest depth.
pub(crate) fn check(tokens: &[TokenWithSpan]) -> Result<usize> {
    let mut outer: Vec<Level> = Vec::new();
    let mut level = Level::default();
    let mut deepest = 0;
    for (index, TokenWithSpan { token, span }) in tokens.iter().enumerate() {
        let after_period = index > 0 && tokens[index - 1].token == Token::Period;
        let keyword = match token {
            Token::Word(_) if after_period => continue,
            Token::Word(word) => word.keyword,
            _ => K::NoKeyword,
        };
        match token {
            Token::SemiColon => (outer, level) = Default::default(),
            Token::RParen | Token::RBracket | Token::RBrace => while close(&mut level, &mut outer) {},
            _ if keyword == K::END && level.is_case => _ = close(&mut level, &mut outer),
            _ if keyword == K::CASE || matches!(token, Token::LParen | Token::LBracket | Token::LBrace) => {
                level.operators += usize::from(*token == Token::LBracket);
                outer.push(std::mem::replace(&mut level, Level { is_case: keyword == K::CASE, ..Level::default() }));
                if outer.len() > MAX_NESTING {
                    return Err(too_nested(*span));
                }
            }
            _ if keyword == K::FROM && index > 0 && is_keyword(&tokens[index - 1].token, K::DISTINCT) => {}
            _ => level.count(token, tokens.get(index + 1).map(|next| &next.token)),
        }
        deepest = deepest.max(level.depth() + outer.len());
        if deepest > MAX_DEPTH {
            let message = format!("the statement is too deep: the limit is {MAX_DEPTH} chained operators or relations");
            return Err(ParseError::new(message, *span).hint("use a list, such as IN (...) or VALUES, or split it up"));
        }
    }
    Ok(deepest)
}

fn is_keyword(token: &Token, keyword: K) -> bool {
    matches!(token, Token::Word(word) if word.keyword == keyword)
}

/// Leaves a level, and says whether it was a `CASE`.
fn close(level: &mut Level, outer: &mut Vec<Level>) -> bool {
    let Some(parent) = outer.pop() else { return false };
    let closed = std::mem::replace(level, parent);
    level.inner = level.inner.max(closed.depth() + 1);
    closed.is_case
}

pub(crate) fn too_nested(span: Span) -> ParseError {
    ParseError::new(format!("the statement is nested too deeply: the limit is {MAX_NESTING} levels"), span)
        .hint("name its inner parts with WITH or CREATE VIEW")
}
