//! `hartbreak backtrace`

use super::symbols::SymbolOptions;
use super::{Result, Target, print};
use crate::inspect::schema::{Activity, HartStack};
use crate::inspect::symbols::Symbols;

#[derive(Debug, clap::Args)]
pub struct Backtrace {
    #[command(flatten)]
    vm: Target,
    #[command(flatten)]
    symbols: SymbolOptions,
}

impl Backtrace {
    pub fn run(self) -> Result {
        let mut client = self.vm.connect()?;
        let symbols = self.symbols.load_if_any(&mut client)?;
        let harts: Vec<HartStack> = client.query("query-stacks")?;
        harts
            .iter()
            .try_for_each(|hart| print(&describe(hart, &symbols)))
    }
}

fn describe(hart: &HartStack, symbols: &Symbols) -> String {
    let state = match (hart.activity, hart.user, hart.interrupts) {
        (Activity::Stopped, ..) => "stopped",
        (Activity::Idle, ..) => "idle",
        (_, true, _) => "busy in user mode",
        (_, _, true) => "busy, interrupts on",
        (_, _, false) => "busy, interrupts off",
    };
    let mut text = format!("hart {}: {state}\n", hart.hart);
    if let Some(trap) = hart.trap {
        let (place, scause, stval) = (symbols.place(trap.sepc), trap.scause, trap.stval);
        text += &format!("  taking a trap from {place}: scause {scause:#x}, stval {stval:#x}\n");
    }
    for (depth, frame) in symbols.frames(&hart.stack).iter().enumerate() {
        let name = match frame.symbol {
            Some(it) => format!(" {}+{:#x}", it.name, frame.address.wrapping_sub(it.start)),
            None if symbols.is_empty() => String::new(),
            None => format!(" {}", symbols.function(frame)),
        };
        let mark = if frame.interrupted {
            " (interrupted)"
        } else {
            ""
        };
        text += &format!("  #{depth:<2} {:#018x}{name}{mark}\n", frame.address);
    }
    text
}
