//! A message's words as an agent should read them, whatever its client has made of mentions and links.

use std::{borrow::Cow, sync::LazyLock};

use regex::Regex;

use super::{
    Private, UserId,
    addressing::{Link, is_part_of_a_word},
    catalogue::NAME_SUFFIX,
};

const BRACKETS: [(char, char); 3] = [('[', ']'), ('<', '>'), ('(', ')')];
/// What clients put between a mention and the words after it.
const SEPARATORS: [char; 4] = [':', ',', '：', '，'];

/// One way in which a message writes a user whom it mentions.
#[derive(Clone, Debug)]
pub struct Name {
    pub user: UserId,
    /// Without a leading `@`.
    written: Private<String>,
}

impl Name {
    /// The user's ID, and the label of each of their pills.
    pub fn all_of<'a>(user: &'a UserId, links: &'a [Link]) -> impl Iterator<Item = Self> {
        let labels = links.iter().filter(move |link| link.user.as_ref() == Some(user)).map(|link| &*link.label);
        let name = |written: &str| Self {
            user: user.clone(),
            written: Private(written.replace(NAME_SUFFIX, "").trim().trim_start_matches('@').into()),
        };
        [&**user].into_iter().chain(labels).map(name).filter(|name| !name.written.0.is_empty())
    }

    /// What follows this name and its separator, if `text` starts with it.
    fn strip_from<'a>(&self, text: &'a str) -> Option<&'a str> {
        let bare = |text: &'a str| text.trim_start_matches('@').strip_prefix(&*self.written.0);
        let text = text.trim_start_matches('@');
        let in_brackets = |(open, close): (char, char)| bare(text.strip_prefix(open)?)?.strip_prefix(close);
        let rest = bare(text).or_else(|| BRACKETS.into_iter().find_map(in_brackets))?;
        let is_whole = !rest.starts_with(is_part_of_a_word);
        is_whole.then(|| rest.trim_start_matches(' ').trim_start_matches(SEPARATORS).trim_start_matches(' '))
    }
}

/// The body with each pill as a plain name, and with the addresses of links that only the HTML has.
pub fn readable(body: &str, links: &[Link]) -> String {
    #[expect(clippy::expect_used, reason = "the pattern is fixed")]
    static PILL: LazyLock<Regex> = LazyLock::new(|| {
        let pill = r"\[((?:[^\[\]]|\[[^\[\]]*\])*)\]\((?:https://matrix\.to/#/(?:@|%40)|matrix:u/)[^\s()]*\)";
        Regex::new(pill).expect("the pattern is valid")
    });
    let body = if body.contains("](") { PILL.replace_all(body, "$1") } else { Cow::from(body) };
    let body = body.replace(NAME_SUFFIX, "");
    let (mut text, mut rest, mut unplaced) = (String::new(), &*body, String::new());
    for Link { label, href, .. } in links.iter().filter(|link| link.user.is_none() && !body.contains(&link.href)) {
        match rest.split_once(label).filter(|_| !label.is_empty()) {
            Some((before, after)) => {
                text.extend([before, label, " (", href, ")"]);
                rest = after;
            }
            None => unplaced.extend(["\n", href]),
        }
    }
    text + rest + &*unplaced
}

/// Splits the mentions that `text` starts with from the rest.
pub fn leading<'a>(text: &'a str, names: &[&Name]) -> (Vec<UserId>, &'a str) {
    let (mut users, mut rest) = (Vec::new(), text.trim_start());
    while let Some((place, after)) = longest_at(rest, names) {
        users.push(names[place].user.clone());
        rest = after.trim_start();
    }
    (users, rest)
}

/// Each name is taken out once, since a label may also be an ordinary word.
pub fn without(text: &str, mut names: Vec<&Name>) -> String {
    let (mut kept, mut rest) = (String::new(), text);
    while let Some(next) = rest.chars().next().filter(|_| !names.is_empty()) {
        match longest_at(rest, &names).filter(|_| !kept.ends_with(is_part_of_a_word)) {
            Some((_, "")) => return kept.trim().trim_end_matches(SEPARATORS).into(),
            Some((place, after)) => {
                names.remove(place);
                rest = after;
            }
            None => {
                kept.push(next);
                rest = &rest[next.len_utf8()..];
            }
        }
    }
    (kept + rest).trim().into()
}

/// The place in `names` of the longest that `text` starts with, and what follows it.
fn longest_at<'a>(text: &'a str, names: &[&Name]) -> Option<(usize, &'a str)> {
    let found = names.iter().enumerate().filter_map(|(place, name)| Some((place, name.strip_from(text)?)));
    found.min_by_key(|(_, rest)| rest.len())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::addressing::in_html;

    #[test]
    fn every_clients_mention_becomes_a_name_and_can_be_taken_out() {
        let links = in_html(&format!("<a href='https://matrix.to/#/@a:x'>Ops [eu]{NAME_SUFFIX}</a>")).links;
        let names = Vec::from_iter(Name::all_of(&"@a:x".parse().unwrap(), &links));
        for (body, shown, bare) in [
            (&*format!("Ops [eu]{NAME_SUFFIX}: blue"), "Ops [eu]: blue", "blue"),
            ("@a:x blue", "@a:x blue", "blue"),
            ("[@a:x](https://matrix.to/#/@a:x) blue", "@a:x blue", "blue"),
            ("[Ops [eu]](https://matrix.to/#/%40a%3Ax): blue", "Ops [eu]: blue", "blue"),
            ("@[Ops [eu]] blue", "@[Ops [eu]] blue", "blue"),
            ("blue, @Ops [eu]", "blue, @Ops [eu]", "blue"),
            ("light @a:x blue:", "light @a:x blue:", "light blue:"),
            ("@a:xy blue", "@a:xy blue", "@a:xy blue"),
        ] {
            assert_eq!(readable(body, &links), shown);
            assert_eq!(without(shown, names.iter().collect()), bare);
        }
    }

    #[test]
    fn a_links_address_follows_its_label_unless_the_body_has_it() {
        let html = "<mx-reply><a href='https://old'>x</a></mx-reply><a href='https://a'>this</a> \
            <a href='https://b'>this</a> <a href='https://c'>c</a> <a href='https://d'><img></a>";
        let text = readable("this and this, [c](https://c)", &in_html(html).links);
        assert_eq!(text, "this (https://a) and this (https://b), [c](https://c)\nhttps://d");
    }
}
