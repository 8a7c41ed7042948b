//! Three columns of text, side by side.

const WIDTH: usize = 34;

pub fn row(cells: [&str; 3]) {
    let columns = cells.map(wrap);
    for line in 0..columns.iter().map(Vec::len).max().unwrap_or_default() {
        let [person, homeserver, ledger] = [0, 1, 2].map(|column| columns[column].get(line).map_or("", String::as_str));
        println!("{person:WIDTH$} │ {homeserver:WIDTH$} │ {ledger}");
    }
    println!("{}", vec!["─".repeat(WIDTH); 3].join("─┼─"));
}

/// Control characters are dropped, so that an agent's words cannot drive the terminal.
fn wrap(text: &str) -> Vec<String> {
    let mut lines = Vec::new();
    for paragraph in text.lines() {
        let mut line: Vec<char> = Vec::new();
        for word in paragraph.split(' ') {
            let word: Vec<char> = word.chars().filter(|c| !c.is_control()).collect();
            for piece in word.chunks(WIDTH) {
                if line.len() + piece.len() > WIDTH {
                    lines.push(String::from_iter(line.drain(..).take(WIDTH)));
                }
                line.extend(piece.iter().chain([&' ']));
            }
        }
        lines.push(String::from_iter(line.into_iter().take(WIDTH)));
    }
    lines
}
