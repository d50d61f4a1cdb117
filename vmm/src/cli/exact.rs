//! `hartbreak inject --at` and `--sweep`

use std::collections::BTreeMap;

use super::symbols::SymbolOptions;
use super::{Result, Target, job, print};
use crate::arch::instruction::Instruction;
use crate::debug::schema::{CodeRange, Finding, InjectAt, InjectedAt, Sweep, Swept, Verdict};
use crate::events::EventName;
use crate::inspect::symbols::{Symbol, Symbols};
use crate::sys::{index, log};

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Exact injection")]
#[command(group = clap::ArgGroup::new("place").args(["at", "sweep"]).conflicts_with_all(["count", "counter", "address"]))]
#[command(mut_arg("symbols", |symbols| symbols.requires("place")))]
pub struct Exact {
    /// Deliver it just before this instruction runs: SYMBOL, SYMBOL+OFFSET or an address
    #[arg(long, value_name = "PLACE")]
    at: Option<String>,
    /// Do so at each instruction of these functions in turn; a final * stands for any ending
    #[arg(long, value_name = "SYMBOL", value_delimiter = ',')]
    sweep: Vec<String>,
    #[command(flatten)]
    symbols: SymbolOptions,
}

/// The options that plain injection has too.
pub struct Common<'a> {
    pub vm: &'a Target,
    pub event: EventName,
    pub hart: Option<usize>,
    pub wait: bool,
    pub timeout: Option<f64>,
}

impl Exact {
    pub fn is_wanted(&self) -> bool {
        self.at.is_some() || !self.sweep.is_empty()
    }

    pub fn run(&self, common: &Common) -> Result {
        match &self.at {
            Some(place) => self.inject_at(place, common),
            None => self.sweep(common),
        }
    }

    fn inject_at(&self, place: &str, common: &Common) -> Result {
        let (mut client, event) = (common.vm.connect()?, common.event);
        let symbols = match Symbols::address(place) {
            Some(_) if self.symbols.symbols.is_none() => Symbols::default(),
            _ => self.symbols.file().load(&mut client)?,
        };
        let address = symbols.resolve(place)?;
        let function = symbols.at(address).map(|symbol| symbol.start);
        let arguments = InjectAt {
            event,
            address,
            function,
            hart: common.hart,
            wait: common.wait,
            timeout: common.timeout,
        };
        let InjectedAt { hart, pc, changed } = client.execute("inject-sse-at", arguments)?;
        let said = format!("{event} on hart {hart} at {}", symbols.place(pc));
        match changed {
            None => print(&format!("{said}: delivered")),
            Some(changes) if changes.is_empty() => print(&format!("{said}: completed")),
            Some(changes) => Err(format!(
                "{said} came back with changed registers: {}",
                changes.join(", ")
            )
            .into()),
        }
    }

    fn sweep(&self, common: &Common) -> Result {
        let (vm, event, hart, timeout) = (common.vm, common.event, common.hart, common.timeout);
        let mut client = vm.connect()?;
        let symbols = self.symbols.file().load(&mut client)?;
        let mut ranges = Vec::new();
        for name in &self.sweep {
            let range = |symbol: &Symbol| CodeRange {
                address: symbol.start,
                length: symbol.size,
            };
            ranges.extend(matching(&symbols, name.trim())?.into_iter().map(range));
        }
        let job_id = Some(job::new_id());
        let arguments = Sweep {
            event,
            ranges,
            hart,
            timeout,
            job_id,
        };
        let swept: Swept = job::follow(vm, &mut client, "sweep-sse", arguments, |at| {
            format!("{} of {} instructions tried", at.done, at.total)
        })?;
        let instructions = &swept.instructions;
        let printed = print(&listing(&symbols, instructions));
        swept.rollback_note().into_iter().for_each(log::warn);
        printed?;

        let verdicts = || instructions.iter().map(|found| found.result);
        let count = |verdict| verdicts().filter(|&it| it == verdict).count();
        let survived = count(Verdict::Survived);
        let failed = instructions.len() - survived - count(Verdict::NotReached);
        Err(match swept.cut_short {
            Some(why) => format!("the sweep ended early: {why}"),
            None if failed > 0 => format!(
                "the guest failed at {failed} of {} instructions",
                instructions.len()
            ),
            None if survived == 0 => match swept.obstacle {
                Some(obstacle) => format!("no instruction was reached by {event}: {obstacle}"),
                None => {
                    "no instruction was reached; make the guest run this code, or raise --timeout"
                        .into()
                }
            },
            None => return Ok(()),
        }
        .into())
    }
}

fn matching<'a>(symbols: &'a Symbols, name: &str) -> Result<Vec<&'a Symbol>> {
    let Some(prefix) = name.strip_suffix('*') else {
        return Ok(vec![symbols.find(name)?]);
    };
    let is_match = |symbol: &&Symbol| symbol.name.starts_with(prefix);
    match Vec::from_iter(symbols.iter().filter(is_match)) {
        none if none.is_empty() => Err(format!("no symbol starts with {prefix:?}").into()),
        some => Ok(some),
    }
}

/// A line for each instruction, and one that sums them up.
fn listing(symbols: &Symbols, findings: &[Finding]) -> String {
    let place = |found: &Finding| symbols.place(found.address).to_string();
    let places = Vec::from_iter(findings.iter().map(place));
    let width = places.iter().map(String::len).max().unwrap_or(0);
    let (mut text, mut counts) = (String::new(), BTreeMap::<_, usize>::new());
    for (found, place) in findings.iter().zip(places) {
        let (address, verdict, desc) = (found.address, words(found.result), &found.desc);
        let digits = 2 * index(Instruction(found.encoding).bytes());
        let encoding = format!("{:0digits$x}", found.encoding);
        let colon = if desc.is_empty() { "" } else { ": " };
        text += &format!("{address:#x}  {place:width$}  {encoding:8}  {verdict}{colon}{desc}\n");
        *counts.entry(found.result).or_default() += 1;
    }
    let tell = |(verdict, count)| format!("{count} {}", words(verdict));
    let counts = Vec::from_iter(counts.into_iter().map(tell)).join(", ");
    text + &format!("{} instructions: {counts}", findings.len())
}

fn words(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Survived => "survived",
        Verdict::NotReached => "not reached",
        Verdict::Crashed => "crashed",
        Verdict::Hung => "hung",
        Verdict::ChangedRegisters => "changed registers",
    }
}
