//! `--trace`: one line for every SSE and PMU call, handler entry and completion.

use std::fmt::{Arguments, Display};
use std::fs::File;
use std::time::Instant;

use vsbi::abi::sse::{self, EventId};
use vsbi::abi::{SbiResult, low_word, pmu};
use vsbi::platform::Call;
use vsbi::sse::{Notice, Outcome, Reply};

use crate::sys::output::Output;

pub struct Trace {
    pub output: Output,
    start: Instant,
}

impl Trace {
    pub fn new(file: File) -> Self {
        Self {
            output: Output::new(file),
            start: Instant::now(),
        }
    }

    /// `next_pc` is where the hart goes on.
    pub fn sse_call(&self, hart: usize, pc: u64, call: Call, reply: Reply, next_pc: u64) {
        use sse::Function::*;
        let function = sse::Function::from_raw(call.function);
        let count = match function {
            Some(Complete | HartUnmask | HartMask) => 0,
            Some(Unregister | Enable | Disable) => 1,
            Some(Inject) => 2,
            Some(Register) => 3,
            Some(ReadAttrs | WriteAttrs) | None => 5,
        };
        let mut arguments = hex(&call.args[..count]);
        if let Some(first) = arguments.first_mut().filter(|_| function.is_some()) {
            *first = EventId(low_word(call.args[0])).to_string();
        }
        let result = match reply {
            Reply::Return(result) => outcome(result),
            Reply::Resumed { event, .. } => format!("completed {event}, resuming at {next_pc:#x}"),
        };
        let (name, arguments) = (name(function, call), arguments.join(", "));
        self.line(
            hart,
            format_args!("pc={pc:#x} sse {name}({arguments}) -> {result}"),
        );
    }

    pub fn pmu_call(&self, hart: usize, pc: u64, call: Call, result: SbiResult) {
        use pmu::Function::*;
        let function = pmu::Function::from_raw(call.function);
        let count = match function {
            Some(NumCounters) => 0,
            Some(CounterInfo | FirmwareRead | FirmwareReadHigh) => 1,
            Some(Stop | SetSnapshot) => 3,
            Some(Start | EventInfo) => 4,
            Some(ConfigMatching) | None => 5,
        };
        let (name, arguments) = (name(function, call), hex(&call.args[..count]).join(", "));
        self.line(
            hart,
            format_args!("pc={pc:#x} pmu {name}({arguments}) -> {}", outcome(result)),
        );
    }

    pub fn notice(&self, notice: Notice) {
        match notice {
            Notice::Entered { ticket, hart, pc } => {
                self.line(hart, format_args!("pc={pc:#x} sse enter {}", ticket.event))
            }
            Notice::Ended { ticket, outcome } => match (outcome, ticket.event) {
                (Outcome::Abandoned(hart), event) => {
                    self.line(hart, format_args!("sse abandon {event}"))
                }
                (Outcome::Dropped, event) => {
                    let hart = ticket.hart.map_or("any".into(), |hart| hart.to_string());
                    self.line(hart, format_args!("sse drop {event}"));
                }
                // The `complete` call's own line says it.
                (Outcome::Completed(_), _) => {}
            },
        }
    }

    fn line(&self, hart: impl Display, text: Arguments) {
        let seconds = self.start.elapsed().as_secs_f64();
        self.output
            .write(format!("{seconds:.6} hart={hart} {text}\n").as_bytes());
    }
}

fn name(function: Option<impl Display>, call: Call) -> String {
    function.map_or_else(
        || format!("function_{:#x}", call.function),
        |known| known.to_string(),
    )
}

fn hex(values: &[u64]) -> Vec<String> {
    values.iter().map(|value| format!("{value:#x}")).collect()
}

fn outcome(result: SbiResult) -> String {
    result.map_or_else(
        |error| error.to_string(),
        |value| format!("SUCCESS {value:#x}"),
    )
}
