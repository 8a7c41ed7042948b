//! Times addressing, rendering and splitting on ordinary and awkward texts, at one size and at ten times it.
//!
//! Run it with `cargo bench -p sotto --bench text`. Linear work shows a ratio near 10.

#[allow(dead_code, unused_imports)]
#[path = "../src/model/mod.rs"]
mod model;

use std::{hint::black_box, time::Instant};

use model::{addressing, render};

const SHAPES: [(&str, &str); 10] = [
    ("prose", "Some **bold** words for @agent-a:x.org, and a [link](https://a.example).\n\n"),
    ("code", "```\nlet x = \"<&>\";\n```\n"),
    ("table", "|a|b|\n|-|-|\n|1|2|\n"),
    ("one word", "é"),
    ("mentions", "@agent-a:x.org "),
    ("backticks", "` @ `` "),
    ("emphasis", "*a _@ "),
    ("brackets", "[@ ![("),
    ("quotes", "> @"),
    ("tags", "<blockquote><a href='matrix:u/a:x'>@"),
];

fn millis<T>(text: &str, work: impl Fn(&str) -> T) -> f64 {
    let once = |_| {
        let began = Instant::now();
        black_box(work(black_box(text)));
        began.elapsed().as_secs_f64() * 1_000.0
    };
    (0..5).map(once).fold(f64::MAX, f64::min)
}

fn table<T>(title: &str, bytes: usize, work: impl Fn(&str) -> T) {
    println!("\n{title}: ms for {bytes} bytes, for ten times that, and the ratio");
    for (name, unit) in SHAPES {
        let [small, large] = [bytes, bytes * 10].map(|size| millis(&unit.repeat(size / unit.len()), &work));
        println!("  {name:10} {small:9.3} {large:9.3} {:6.1}", large / small.max(0.001));
    }
}

fn main() {
    table("Addressing, plain", 6_500, addressing::in_plain_text);
    table("Addressing, HTML", 6_500, addressing::in_html);
    table("Rendering and splitting", 100_000, |text| render::split(text).count());
}
