//! Samples gathered by function, and shown as a table, folded stacks or a flame graph.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use inferno::flamegraph::{self, TextTruncateDirection};

use crate::inspect::schema::Samples;
use crate::inspect::symbols::Symbols;
use crate::inspect::unwind::from_text;

/// Naming stacks takes a CPU that the guest may need, so it waits for the end or for this many.
const BACKLOG: usize = 200_000;

pub struct Summary<'a> {
    pub symbols: &'a Symbols,
    rate: f64,
    seconds: f64,
    harts: BTreeMap<usize, Counts>,
    /// Functions from the outermost inwards, as a folded line has them.
    stacks: BTreeMap<String, u64>,
    unnamed: Vec<(String, u64)>,
}

#[derive(Clone, Copy, Default)]
struct Counts {
    kept: u64,
    lost: u64,
    idle: u64,
    stopped: u64,
}

impl<'a> Summary<'a> {
    pub fn new(symbols: &'a Symbols, rate: f64) -> Self {
        Self {
            symbols,
            rate,
            seconds: 0.0,
            harts: BTreeMap::new(),
            stacks: BTreeMap::new(),
            unnamed: Vec::new(),
        }
    }

    pub fn add(&mut self, samples: Samples) {
        self.seconds = samples.seconds;
        for hart in samples.harts {
            let counts = self.harts.entry(hart.hart).or_default();
            counts.idle += hart.idle;
            counts.stopped += hart.stopped;
            counts.lost += hart.lost;
            counts.kept += hart.stacks.iter().map(|(_, count)| count).sum::<u64>();
            self.unnamed.extend(hart.stacks);
        }
        if self.unnamed.len() > BACKLOG {
            self.name_stacks();
        }
    }

    /// Comes between the last samples and any output.
    pub fn name_stacks(&mut self) {
        for (stack, count) in self.unnamed.drain(..) {
            let frames = self.symbols.frames(&from_text(&stack));
            let name = |frame| foldable(self.symbols.function(frame));
            let names = Vec::from_iter(frames.iter().rev().map(name));
            *self.stacks.entry(names.join(";")).or_default() += count;
        }
    }

    /// How many samples have a stack.
    pub fn kept(&self) -> u64 {
        self.harts.values().map(|counts| counts.kept).sum()
    }

    fn heading(&self) -> String {
        let (kept, seconds, rate) = (self.kept(), self.seconds, self.rate);
        format!("{kept} samples of busy harts in {seconds:.1} s at {rate} Hz")
    }

    /// What each hart did, and the `top` functions by their own samples.
    pub fn text(&self, top: usize, callers: bool) -> String {
        let percent =
            |part: u64, whole: u64| format!("{:5.1}%", 100.0 * part as f64 / whole.max(1) as f64);
        let mut text = self.heading() + "\n";
        for (hart, counts) in &self.harts {
            let (kept, lost, idle, stopped) =
                (counts.kept, counts.lost, counts.idle, counts.stopped);
            let all = kept + lost + idle + stopped;
            let [busy, idle, stopped] = [kept + lost, idle, stopped].map(|part| percent(part, all));
            text += &format!("hart {hart}: {busy} busy {idle} idle {stopped} stopped");
            // The first and the last period need not be whole.
            let missed = self.seconds * self.rate - all as f64;
            if missed >= 2.0 {
                text += &format!("; {missed:.0} samples missed while paused or without a host CPU");
            }
            if lost > 0 {
                text += &format!("; {lost} lost for lack of room, so lower --rate");
            }
            text += "\n";
        }

        let mut functions = BTreeMap::<&str, (u64, u64)>::new();
        for (stack, count) in &self.stacks {
            let own = stack.rsplit(';').next();
            for name in BTreeSet::from_iter(stack.split(';')) {
                let counts = functions.entry(name).or_default();
                counts.0 += if own == Some(name) { *count } else { 0 };
                counts.1 += count;
            }
        }
        let mut functions = Vec::from_iter(functions);
        functions.sort_by_key(|&(_, counts)| Reverse(counts));
        let row = |own: &str, total: &str, name: &str| match callers {
            true => format!("{own:>6} {total:>7}  {name}\n"),
            false => format!("{own:>6}  {name}\n"),
        };
        if !functions.is_empty() {
            text += &format!("\n{}", row("self", "total", "function"));
        }
        let kept = self.kept();
        for (name, (own, total)) in functions.into_iter().take(top) {
            text += &row(&percent(own, kept), &percent(total, kept), name);
        }
        text
    }

    pub fn folded(&self) -> String {
        self.stacks
            .iter()
            .map(|(stack, count)| format!("{stack} {count}\n"))
            .collect()
    }

    pub fn flame_graph(&self, writer: impl Write) -> io::Result<()> {
        let mut options = flamegraph::Options::default();
        options.title = self.heading();
        options.deterministic = true;
        // A Rust path ends in what matters, and a C name starts with it.
        options.text_truncate_direction = match self.stacks.keys().any(|stack| stack.contains("::"))
        {
            true => TextTruncateDirection::Left,
            false => TextTruncateDirection::Right,
        };
        flamegraph::from_lines(&mut options, self.folded().lines(), writer)
    }
}

/// The folded format has no escapes: `;` parts frames, `#` starts a comment, and a number after a
/// space is a count. XML has none for its two forbidden characters.
fn foldable(name: String) -> String {
    if name
        .bytes()
        .all(|byte| byte > b';' && byte.is_ascii() || matches!(byte, b'.'..=b':'))
    {
        return name;
    }
    let name = name
        .replace(';', ",")
        .replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}");
    match name.starts_with('#')
        || !name.ends_with(|last: char| last.is_alphabetic() || ">}])".contains(last))
    {
        true => name.replace(char::is_whitespace, "_"),
        false => name,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::inspect::schema::HartSamples;

    fn summary<'a>(symbols: &'a Symbols, stacks: &[(&str, u64)]) -> Summary<'a> {
        let stack = |&(text, count): &(&str, u64)| (text.into(), count);
        let hart = HartSamples {
            idle: 4,
            lost: 2,
            stacks: stacks.iter().map(stack).collect(),
            ..Default::default()
        };
        let mut summary = Summary::new(symbols, 15.0);
        summary.add(Samples {
            seconds: 1.0,
            harts: vec![hart],
        });
        summary.name_stacks();
        summary
    }

    #[test]
    fn recursion_counts_once_and_every_due_sample_is_accounted_for() {
        let symbols = Symbols::parse(&b"100 t leaf\n200 t main\n"[..]).unwrap();
        let summary = summary(&symbols, &[("110 0 120 210", 3), ("220", 1)]);
        assert_eq!(summary.folded(), "main 1\nmain;leaf;leaf 3\n");
        let text = summary.text(9, true);
        for words in [
            "60.0% busy",
            "5 samples missed",
            "2 lost",
            " 75.0%   75.0%  leaf\n 25.0%  100.0%  main",
        ] {
            assert!(text.contains(words), "{text}");
        }
    }

    #[test]
    fn names_stay_text_in_a_flame_graph() {
        let map = "100 t <script>alert(\"&\")</script>\n200 t # a;b 7\n300 t \x1b[2J\u{ffff}\n";
        let symbols = Symbols::parse(map.as_bytes()).unwrap();
        let summary = summary(&symbols, &[("100", 1), ("200", 1), ("300", 1)]);
        let mut svg = Vec::new();
        summary.flame_graph(&mut svg).unwrap();
        let svg = String::from_utf8(svg).unwrap();
        assert!(!svg.contains("<script>alert") && !svg.contains(['\x1b', '\u{ffff}']));
        for title in [
            "&lt;script&gt;alert",
            "#_a,b_7 (1 samples",
            "all (3 samples",
        ] {
            assert!(svg.contains(title), "{title}");
        }
    }
}
