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
            (0xffff_ffff_0100_0008, "0xffffffff01000008"),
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
        let frames = symbols.frames(&[crate::inspect::unwind::Context { pc, ra, returns }]);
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

#[test]
fn a_map_names_nothing_in_its_holes() {
    let symbols = parse(
        "10000 N .debug\n10100 n __efistub_.LASF1\n\
         80000 T last_function\n80010 t __pi_.L3\n80100 T __lock_text_end\n80100 T _etext\n\
         90000 D before_a_hole\n800000 D __key_link_end\n801000 B _end\n",
    )
    .unwrap();
    let places = [
        0x10000, 0x10104, 0x80014, 0x80104, 0x92000, 0x80_0004, 0x80_1004,
    ];
    assert_eq!(
        places
            .map(|address| symbols.place(address).to_string())
            .join(" "),
        "0x10000 0x10104 last_function+0x14 0x80104 0x92000 __key_link_end+0x4 0x801004"
    );
}

#[test]
fn an_elf_file_names_only_what_its_loaded_sections_hold() {
    const ABSOLUTE: u64 = 0xfff1;
    let names = b"\0debug\0code\0beyond\0data\0number\0";
    let section = |kind: u64, flags, address, offset, size, link| {
        [kind << 32, flags, address, offset, size, link, 8, 24]
    };
    let label = |name: u64, section: u64, address| [name | section << 48, address, 0];
    let header = [
        0x0001_0102_464c_457f,
        0,
        0x1_00f3_0002,
        0,
        0,
        64,
        0,
        6 << 32,
    ];
    let sections = [
        [0; 8],
        section(1, 0, 0, 0, 0x2000, 0),
        section(1, 6, 0x8000, 0, 0x100, 0),
        section(1, 3, 0x9000, 0, 0x100, 0),
        section(2, 0, 0, 448, 120, 5),
        section(3, 0, 0, 568, names.len() as u64, 0),
    ];
    let labels = [
        label(1, 1, 0x1000),
        label(7, 2, 0x8000),
        label(12, 2, 0x8800),
        label(19, 3, 0x9000),
        label(24, ABSOLUTE, 0x7000),
    ];
    let words = [&header, sections.as_flattened(), labels.as_flattened()].concat();
    let bytes = words.iter().flat_map(|word| word.to_le_bytes());
    let symbols = Symbols::parse(Vec::from_iter(bytes.chain(*names))).unwrap();
    let places = [0x1004, 0x7000, 0x80fe, 0x8100, 0x8804, 0x9004, 0x9100];
    assert_eq!(
        places
            .map(|address| symbols.place(address).to_string())
            .join(" "),
        "0x1004 0x7000 code+0xfe 0x8100 0x8804 data+0x4 0x9100"
    );
}

#[test]
fn modules_are_named_from_memory_even_if_their_list_is_a_circle() {
    let mut symbols = parse("1000 D modules\n1008 R linux_banner\n9000 t stale\t[m]").unwrap();
    let module = |next, kallsyms| [next, 0, 0, kallsyms, 0x4000, 1, 0x4018, 0x4020];
    let function = |name: u64, start| [name | 2 << 32 | 1 << 48, start, 0x20];
    let pages: [&[u64]; 6] = [
        &[0x2000],
        &module(0x3000, 0x2020),
        // This one is in its `init`, and has a second table for that.
        &module(0x2000, 0x5000),
        &[
            function(1, 0x9000),
            [u64::from_le_bytes(*b"\0core\0\0\0"), 0, 0],
        ]
        .concat(),
        &[0x6000, 1, 0x6018, 0x6020],
        &[
            function(1, 0x8000),
            [u64::from_le_bytes(*b"\0init\0\0\0"), 0, 0],
        ]
        .concat(),
    ];
    let memory = &mut |address, size| {
        let address = usize::try_from(address).unwrap();
        let words = &pages[address / 4096 - 1][address % 4096 / 8..];
        let bytes = words.iter().flat_map(|word| word.to_le_bytes());
        Ok(bytes.take(usize::try_from(size).unwrap()).collect())
    };
    symbols.read_modules(memory).unwrap();
    let places = [0x8002, 0x9004, 0x9020].map(|address| symbols.place(address).to_string());
    assert_eq!(places, ["init+0x2", "core+0x4", "0x9020"]);
    assert_eq!(symbols.resolve("core+4").unwrap(), 0x9004);
}
