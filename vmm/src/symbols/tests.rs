use super::*;

const KALLSYMS: &str = "\
0000000000001234 A a_number
ffffffff80002000 T _stext
ffffffff80002000 t do_one_initcall
ffffffff80002100 t show
ffffffff80002100 t $x
ffffffff80002180 t .Lloop
ffffffff80002204 T handle_exception
ffffffff80002300 t show
ffffffff80002400 T _ZN4core3fmt5write17h0123456789abcdefE
ffffffff80002500 T _etext
ffffffff01000000 t virtblk_done\t[virtio_blk]
";

fn parse(text: &str) -> Result<Symbols, Problem> {
    Symbols::parse(text.as_bytes().to_vec())
}

#[test]
fn addresses_get_the_best_name_however_the_file_was_saved() {
    let forms = [
        KALLSYMS.into(),
        KALLSYMS.replace('\n', "\r\n"),
        KALLSYMS.replace('\n', "\r"),
        KALLSYMS.replace('\n', " \r\r\n\n").replace('\t', "    "),
        format!(
            "\u{feff}{}",
            KALLSYMS.trim_end().replace("ffffffff", "FFFFFFFF")
        ),
    ];
    for text in forms {
        let symbols = parse(&text).unwrap();
        for (address, place) in [
            (0xffff_ffff_8000_2010, "do_one_initcall+0x10"),
            (0xffff_ffff_8000_2190, "show+0x90"),
            (0xffff_ffff_8000_2400, "core::fmt::write+0x0"),
            (0xffff_ffff_0100_0008, "virtblk_done+0x8"),
            (0xffff_ffff_4000_0000, "0xffffffff40000000"),
            (0x1234, "0x1234"),
        ] {
            assert_eq!(symbols.place(address).to_string(), place);
        }
    }
}

#[test]
fn a_place_is_named_however_users_type_it() {
    let symbols = parse(KALLSYMS).unwrap();
    for text in [
        "write+16",
        "fmt::write + 0x10",
        "core::fmt::write+0x10/0x100",
        "ffffffff80002410",
        "0xFFFFFFFF80002410",
    ] {
        assert_eq!(
            symbols.resolve(text).unwrap(),
            0xffff_ffff_8000_2410,
            "{text}"
        );
    }
    assert_eq!(symbols.find("handle_exception").unwrap().size, 0xfc);
    for (text, words) in [
        ("show", "0xffffffff80002300"),
        ("HANDLE", "handle_exception"),
        ("write+x", "bad offset"),
    ] {
        let error = symbols.resolve(text).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn files_without_symbols_are_refused_by_name() {
    let stub =
        "ffffffffffffffff B The real System.map is in the linux-image-<version>-dbg package\n";
    for (text, words) in [
        (stub, "Debian's stub"),
        (
            "0000000000000000 T _start\n0000000000000000 t x\n",
            "as root",
        ),
        ("\n", "no symbols"),
        ("MZ\0\0", "Linux Image"),
        ("80 T a\nhello\n", "line 2"),
        ("\x7fELF", "truncated"),
    ] {
        let error = parse(text).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn symbols_follow_a_kernel_that_has_moved() {
    let mut symbols = parse(KALLSYMS).unwrap();
    assert!(symbols.relocate(&[0, 0]) && symbols.relocate(&[0xffff_ffff_8000_2204]));
    assert!(!symbols.relocate(&[0xffff_ffff_8000_2208]));
    assert!(symbols.find("virtblk_done").is_ok());
    assert!(symbols.relocate(&[0, 0xffff_ffff_9a20_2205]));
    assert_eq!(symbols.place(0xffff_ffff_9a20_2104).to_string(), "show+0x4");
    assert!(symbols.find("virtblk_done").is_err() && symbols.at(0xffff_ffff_0100_0000).is_none());
}

#[test]
fn a_label_is_found_but_does_not_split_its_function() {
    let list = [
        ("f", 0x100, 0x40),
        ("label", 0x110, 0),
        ("g\x1b[2J", 0x200, 8),
    ];
    let symbols = Symbols::new(Vec::from_iter(
        list.map(|(n, at, size)| Symbol::new(n, at, size).unwrap()),
    ));
    assert_eq!(symbols.resolve("label").unwrap(), 0x110);
    let places = [0x120, 0x140, 0x200].map(|address| symbols.place(address).to_string());
    assert_eq!(places, ["f+0x20", "0x140", "g\\u{1b}[2J+0x0"]);
}

#[test]
fn ra_counts_as_a_caller_only_where_a_function_has_no_frame() {
    let symbols =
        parse("100 t leaf\n200 t middle\n300 t outer\n400 t trap_entry\n500 t end").unwrap();
    let names = |pc, ra, returns: &[u64]| {
        let (ra, returns) = (Some(ra), returns.into());
        let frames = symbols.frames(&[crate::unwind::Context { pc, ra, returns }]);
        Vec::from_iter(frames.iter().map(|frame| symbols.function(frame))).join(" ")
    };
    assert_eq!(names(0x100, 0x210, &[0x310]), "leaf middle outer");
    assert_eq!(names(0x110, 0x210, &[0x210, 0x310]), "leaf middle outer");
    assert_eq!(names(0x120, 0x118, &[0x300, 0x310]), "leaf middle outer");
    assert_eq!(names(0x110, 7, &[9, 0x310, 9, 9]), "leaf [unknown] outer");
    assert_eq!(
        names(0x110, 0x410, &[0x410, 0x300]),
        "leaf trap_entry outer"
    );
}

#[test]
fn a_name_that_doubles_itself_is_cut_short() {
    // Each tuple holds the one before it twice, by its offset in base 62.
    let (mut name, mut last) = (String::from("INvC1a1bThhE"), 8);
    for _ in 0..24 {
        let digit = |value: usize| {
            let mut digits = ('0'..='9').chain('a'..='z').chain('A'..='Z');
            digits.nth(value).unwrap()
        };
        let back = format!("B{}{}_", digit((last - 1) / 62), digit((last - 1) % 62));
        last = name.len();
        name += &format!("T{back}{back}E");
    }
    // In full, these would come to two gigabytes.
    let symbols = parse(&format!("1000 T _R{name}E\n").repeat(2000)).unwrap();
    let name = &symbols.at(0x1000).unwrap().name;
    assert!(name.starts_with("a::b::<(u8, u8), ((u8, u8), (u8, u8)),"));
    assert_eq!(name.len(), MAX_NAME);
}

#[test]
fn a_name_that_demangles_to_nothing_stays_as_it_is() {
    let symbols = parse("1000 T _ZNE").unwrap();
    assert_eq!(symbols.place(0x1000).to_string(), "_ZNE+0x0");
}
