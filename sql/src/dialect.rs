//! The dialect that sqlparser reads expressions in: DataFusion's default, with hooks back into this parser.

use std::any::TypeId;

use sqlparser::ast::Expr;
use sqlparser::dialect::{Dialect, GenericDialect, Precedence};
use sqlparser::keywords::Keyword;
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::Token;

use crate::parser::{Cursor, Shared};

/// As in PostgreSQL, `||` and the JSON operators bind less than arithmetic and more than comparisons.
const OTHER_OPERATOR: u8 = 25;

#[derive(Debug, Default)]
pub(crate) struct TailraceDialect(pub Shared);

macro_rules! enable {
    ($($feature:ident)*) => { $(fn $feature(&self) -> bool { true })* };
}

impl Dialect for TailraceDialect {
    /// sqlparser turns some syntax on by the dialect's type alone.
    fn dialect(&self) -> TypeId {
        TypeId::of::<GenericDialect>()
    }

    fn is_identifier_start(&self, c: char) -> bool {
        c.is_alphabetic() || c == '_'
    }

    fn is_identifier_part(&self, c: char) -> bool {
        c.is_alphanumeric() || c == '_' || c == '$'
    }

    enable! {
        allow_extract_custom allow_extract_single_quotes support_map_literal_syntax
        supports_array_typedef_with_brackets supports_bitwise_shift_operators supports_comma_separated_trim
        supports_data_type_signed_suffix supports_dictionary_syntax supports_extract_comma_syntax
        supports_filter_during_aggregation supports_group_by_expr supports_named_fn_args_with_assignment_operator
        supports_nested_comments supports_order_by_all supports_pipe_operator
        supports_select_wildcard_except supports_select_wildcard_exclude supports_select_wildcard_replace
        supports_string_escape_constant supports_struct_literal supports_unicode_string_literal
        supports_window_clause_named_window_reference supports_window_function_null_treatment_arg
    }

    fn get_next_precedence(&self, parser: &Parser) -> Option<Result<u8, ParserError>> {
        match parser.peek_tokens_ref().map(|token| &token.token) {
            [Token::StringConcat, _] => Some(Ok(OTHER_OPERATOR)),
            // In `DEFAULT 0 NOT NULL` the expression ends before the constraint.
            [Token::Word(not), Token::Word(null)] if (not.keyword, null.keyword) == (Keyword::NOT, Keyword::NULL) => {
                Some(Ok(self.prec_unknown()))
            }
            _ => None,
        }
    }

    fn prec_value(&self, precedence: Precedence) -> u8 {
        match precedence {
            Precedence::PgOther => OTHER_OPERATOR,
            other => GenericDialect.prec_value(other),
        }
    }

    fn parse_prefix(&self, parser: &mut Parser) -> Option<Result<Expr, ParserError>> {
        Cursor::new(parser, &self.0).hook(Cursor::prefix)
    }

    fn parse_infix(&self, parser: &mut Parser, left: &Expr, precedence: u8) -> Option<Result<Expr, ParserError>> {
        Cursor::new(parser, &self.0).hook(|cursor| cursor.infix(left, precedence))
    }
}
