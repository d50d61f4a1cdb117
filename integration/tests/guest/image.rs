//! What holds before the kernel runs.

mod outside {
    use std::collections::BTreeSet;
    use std::fs;

    use integration::{Process, files, outside};
    use object::{Object, ObjectSymbol};

    /// Tools that unwind, symbolise and sweep the guest from outside find their way by these.
    #[test]
    fn entry_code_and_every_operation_have_a_symbol_of_their_own() {
        let mut wanted: Vec<String> = Vec::new();
        let entries = "trap_entry trap_return context_switch sse_entry this_cpu_cmpxchg128";
        wanted.extend(entries.split(' ').map(Into::into));
        for operation in "read write add and or add_return xchg cmpxchg try_cmpxchg".split(' ') {
            wanted.extend([8, 16, 32, 64].map(|bits| format!("this_cpu_{operation}_u{bits}")));
        }

        let elf = fs::read(files::built_in_guest()).unwrap();
        let elf = object::File::parse(elf.as_slice()).unwrap();
        let mut addresses = BTreeSet::new();
        for name in wanted {
            let symbol = elf.symbol_by_name(&name).expect(&name);
            assert!(
                symbol.size() > 0 && addresses.insert(symbol.address()),
                "{name}"
            );
        }
    }

    #[test]
    fn misuse_of_per_cpu_data_does_not_compile() {
        const FILE: &str = "guest-kernel/src/percpu/misuse.rs";
        let source = fs::read_to_string(files::source(FILE)).unwrap();
        let marked = |(line, number): (&str, usize)| {
            Some(format!(
                "{FILE}:{number} {}",
                line.split_once("// error ")?.1
            ))
        };
        let expected: BTreeSet<_> = source.lines().zip(1..).filter_map(marked).collect();
        assert!(expected.len() > 10);

        let check = "cargo rustc --package=guest-kernel --lib --profile=check \
                     --target=riscv64gc-unknown-none-elf --message-format=short -- --cfg=misuse";
        let check: Vec<_> = check.split_whitespace().collect();
        let outcome = Process::run(&mut outside::xtask(&check));
        let reported = |line: &str| {
            let (place, rest) = line.split_once(": error[")?;
            Some(format!(
                "{} {}",
                place.rsplit_once(':')?.0,
                rest.split_once(']')?.0
            ))
        };
        let found: BTreeSet<_> = outcome.stderr.lines().filter_map(reported).collect();
        assert_eq!(found, expected, "{outcome}");
    }
}
