//! A statement and its parameters.

use std::{borrow::Cow, fmt::Write};

use super::Value;

/// A few sizes only, so that each is prepared once. A homeserver that is busy gives 100 events at a time.
const BATCH_SIZES: [usize; 6] = [100, 20, 4, 3, 2, 1];

/// Makes a [`Sql`](crate::sql::Sql) of a statement and its parameters `$1`, `$2` and so on.
#[macro_export]
macro_rules! sql {
    ($statement:expr $(, $parameter:expr)* $(,)?) => {
        $crate::sql::Sql { text: $statement.into(), parameters: $crate::values![$($parameter),*] }
    };
}

/// Makes a list of [`Value`](crate::sql::Value)s.
#[macro_export]
macro_rules! values {
    ($($parameter:expr),* $(,)?) => {
        vec![$($crate::sql::Parameter::value(&$parameter)),*]
    };
}

/// Its text is the program's own. Whatever comes from outside is a parameter.
pub struct Sql {
    /// In what the two dialects share, and PostgreSQL's row locks. It has no `$` but in its parameters.
    pub text: Cow<'static, str>,
    /// The first is `$1`.
    pub parameters: Vec<Value>,
}

impl Sql {
    /// Their texts, renumbered so that they can be parts of one statement, and the parameters of that.
    pub(super) fn share_parameters(statements: Vec<Self>) -> (Vec<String>, Vec<Value>) {
        let mut shared = Vec::new();
        let renumber = |Self { text, parameters }| {
            let mut pieces = text.split('$');
            let mut renumbered = pieces.next().unwrap_or_default().to_owned();
            for piece in pieces {
                let (number, rest) = piece.split_at(piece.bytes().take_while(u8::is_ascii_digit).count());
                let _ = write!(renumbered, "${}{rest}", shared.len() + number.parse::<usize>().unwrap_or_default());
            }
            shared.extend(parameters);
            renumbered
        };
        (statements.into_iter().map(renumber).collect(), shared)
    }

    /// The statements that between them put each of `rows`, in order, where `template` has `{rows}`.
    pub fn batches(template: &str, rows: Vec<Vec<Value>>) -> impl Iterator<Item = Self> {
        let mut rows = rows.into_iter();
        std::iter::from_fn(move || {
            let size = BATCH_SIZES.into_iter().find(|size| *size <= rows.len())?;
            let (mut tuples, mut parameters) = (String::new(), Vec::new());
            for row in rows.by_ref().take(size) {
                tuples.push_str(if parameters.is_empty() { "(" } else { "),(" });
                for place in 1..=row.len() {
                    let _ = write!(tuples, "{}${}", if place > 1 { "," } else { "" }, parameters.len() + place);
                }
                parameters.extend(row);
            }
            Some(Self { text: template.replace("{rows}", &(tuples + ")")).into(), parameters })
        })
    }
}
