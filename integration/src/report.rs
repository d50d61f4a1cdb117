//! The tables that benchmarks print.

use comfy_table::{CellAlignment, presets};

use crate::place;

/// What a time in nanoseconds means here: `instructions` in counted mode, or else `ns`.
pub fn unit() -> &'static str {
    if place::counted() {
        "instructions"
    } else {
        "ns"
    }
}

/// The middle one of `samples`.
pub fn median(samples: impl IntoIterator<Item = f64>) -> f64 {
    let mut samples: Vec<_> = samples.into_iter().collect();
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

/// One figure, with what it is compared against.
pub struct Row {
    work: String,
    figure: f64,
    unit: String,
    peers: Vec<(String, f64)>,
    target: Option<(String, bool)>,
}

impl Row {
    /// Adds the figure of a peer or baseline, measured in the same run.
    pub fn peer(&mut self, name: &str, figure: f64) -> &mut Self {
        self.peers.push((name.into(), figure));
        self
    }

    /// Sets a target in words, and whether it was met.
    pub fn target(&mut self, target: &str, met: bool) -> &mut Self {
        self.target = Some((target.into(), met));
        self
    }

    /// Sets an upper limit as the target.
    pub fn at_most(&mut self, limit: f64) -> &mut Self {
        self.target(&format!("<= {}", number(limit)), self.figure <= limit)
    }

    /// Sets a lower limit as the target.
    pub fn at_least(&mut self, limit: f64) -> &mut Self {
        self.target(&format!(">= {}", number(limit)), self.figure >= limit)
    }

    /// Sets a limit in instructions, which has no meaning outside counted mode.
    pub fn at_most_counted(&mut self, limit: f64) -> &mut Self {
        if place::counted() {
            self.at_most(limit);
        }
        self
    }

    fn cells(&self) -> [String; 6] {
        let peer = |(name, figure): &(String, f64)| {
            let ratio = (*figure != 0.0).then(|| format!(" (ours: {:.2}x)", self.figure / figure));
            format!("{name} {}{}", number(*figure), ratio.unwrap_or_default())
        };
        let (target, verdict) = match &self.target {
            Some((target, true)) => (target.as_str(), "met"),
            Some((target, false)) => (target.as_str(), "MISSED"),
            None => ("", ""),
        };
        [
            self.work.clone(),
            number(self.figure),
            self.unit.clone(),
            self.peers.iter().map(peer).collect::<Vec<_>>().join("; "),
            target.into(),
            verdict.into(),
        ]
    }
}

fn number(figure: f64) -> String {
    let whole = figure.abs() >= 100.0 || figure.fract() == 0.0;
    format!("{figure:.*}", if whole { 0 } else { 2 })
}

/// A table of figures. A missed target is reported, and is no failure.
pub struct Table {
    title: String,
    rows: Vec<Row>,
}

impl Table {
    pub fn new(title: &str) -> Self {
        Self {
            title: title.into(),
            rows: Vec::new(),
        }
    }

    /// Adds a figure.
    pub fn row(&mut self, work: &str, figure: f64, unit: &str) -> &mut Row {
        self.rows.push_mut(Row {
            work: work.into(),
            figure,
            unit: unit.into(),
            peers: Vec::new(),
            target: None,
        })
    }

    /// Prints it as Markdown, under a title that says where the figures come from.
    pub fn print(&self) {
        let mut table = comfy_table::Table::new();
        table.load_preset(presets::ASCII_MARKDOWN);
        table.set_header(["Work", "Figure", "Unit", "Beside", "Target", ""]);
        table.add_rows(self.rows.iter().map(Row::cells));
        let figures = table.column_mut(1).unwrap();
        figures.set_cell_alignment(CellAlignment::Right);
        let source = match (place::profile().as_str(), place::counted()) {
            ("native", _) => "this machine".into(),
            ("outside", _) => "emulated machines".into(),
            (profile, true) => format!("emulated {profile} host, counted"),
            (profile, false) => format!("emulated {profile} host, wall clock"),
        };
        let bridge = if place::bridged() { ", bridge in" } else { "" };
        println!("\n{} ({source}{bridge})\n\n{table}\n", self.title);
    }
}
