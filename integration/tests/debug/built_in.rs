//! The built-in guest's entry code and per-CPU operations, swept.

use integration::{Value, Vm, files, json};
use object::{Object, ObjectSymbol};

/// An address and a length.
type Range = (u64, u64);

/// Sweeps `ranges`, and returns the instructions that were not reached.
fn unreached(cmdline: &str, ranges: &[Range]) -> Vec<Range> {
    let mut vm = Vm::start(&["--cpus", "2", "--memory", "64M", "--cmdline", cmdline]);
    vm.wait_for("stress: ready");
    let range = |(address, length): &_| json!({"address": address, "length": length});
    let ranges = Value::from_iter(ranges.iter().map(range));
    // The timeout spans several of the workload's rounds, each of which runs every path.
    let arguments = json!({"event": "local-high-ras", "ranges": ranges, "timeout": 0.4});
    let reply = vm.qmp().call("sweep-sse", arguments);
    assert_eq!(reply.get("cut-short"), None);
    let all = reply["instructions"].as_array().unwrap();
    let rest = all.iter().filter(|found| found["result"] != "survived");
    let rest = Vec::from_iter(rest.map(|found| {
        assert_eq!(found["result"], "not-reached", "{cmdline}: {found}");
        (found["address"].as_u64().unwrap(), 2)
    }));
    println!("{cmdline}: {} of {} left", rest.len(), all.len());
    rest
}

fn sweep_everything() {
    let elf = std::fs::read(files::built_in_guest()).unwrap();
    let elf = object::File::parse(&*elf).unwrap();
    let is_swept = |name: &str| {
        ["trap_entry", "trap_return", "context_switch"].contains(&name)
            || name.starts_with("this_cpu_")
    };
    let functions = elf
        .symbols()
        .filter(|symbol| symbol.name().is_ok_and(is_swept));
    let all = Vec::from_iter(functions.map(|symbol| (symbol.address(), symbol.size())));
    assert_eq!(
        all.len(),
        3 + 9 * 4 + 1,
        "nine operations in four widths, and the pair"
    );

    let mut fallbacks = unreached("stress", &all);
    // An instruction that runs all the time shows the sweep that the guest lives.
    fallbacks.push((elf.symbol_by_name("context_switch").unwrap().address(), 2));
    let left = unreached("stress without=zabha,zacas", &fallbacks);
    assert!(left.is_empty(), "never reached: {left:x?}");
}

mod on_rich {
    mod counted {
        #[test]
        fn it_survives_an_event_at_every_instruction() {
            crate::built_in::sweep_everything();
        }
    }
}
