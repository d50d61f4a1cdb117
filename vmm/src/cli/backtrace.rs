//! `hartbreak backtrace`

use super::{Result, Target, print};
use crate::qmp::tools::{Activity, HartStack, Trap};
use crate::symbols::{SymbolOptions, Symbols};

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
    if let Some(Trap {
        scause,
        sepc,
        stval,
    }) = hart.trap
    {
        text += &format!(
            "  taking a trap from {}: scause {scause:#x}, stval {stval:#x}\n",
            symbols.place(sepc)
        );
    }
    for (depth, frame) in symbols.frames(&hart.stack).iter().enumerate() {
        let name = match frame.symbol {
            Some(symbol) => format!(
                " {}+{:#x}",
                symbol.name,
                frame.address.wrapping_sub(symbol.start)
            ),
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
