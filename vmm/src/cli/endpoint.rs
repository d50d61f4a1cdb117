//! The names of sockets and outputs, as users of QEMU and perf write them.
//!
//! A spelling that we serve becomes a path. One that we do not is refused, where it would otherwise
//! make a file of that name. `./NAME` is always a file.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use clap::builder::{PathBufValueParser, TypedValueParser};

use crate::sys::output_file::STDOUT;

type Parsed = Result<PathBuf, String>;

/// QEMU's character devices, which stand alone or before a colon or a comma.
#[rustfmt::skip]
const BACKENDS: &[&str] = &[
    STDOUT, "stdio", "null", "none", "pty", "vc", "msmouse", "braille",
];
/// The prefixes of QEMU's character devices, traces and migration addresses.
#[rustfmt::skip]
const PREFIXES: &[&str] = &[
    "tcp:", "udp:", "telnet:", "tn3270:", "websocket:", "vsock:", "unix:", "pipe:", "file:", "mon:",
    "chardev:", "fd:", "exec:", "socket,", "socket=", "enable=", "events=",
];
const COMPRESSED: &[&str] = &["gz", "zst", "xz", "bz2", "lz4", "zip"];
/// The extensions of other profilers' formats, and of other kinds of picture.
#[rustfmt::skip]
const FOREIGN_PROFILES: &[&str] = &[
    "data", "perf", "pprof", "pb", "prof", "json", "speedscope", "cpuprofile", "jfr", "nettrace",
    "pftrace", "perfetto-trace", "etl", "callgrind", "csv", "dot", "html", "htm", "pdf", "png",
    "jpg", "jpeg", "gif", "svgz",
];

/// Makes one of this module's functions into a parser for clap. A name that is not text is a path.
pub fn parser(parse: fn(&str) -> Parsed) -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().try_map(move |path| path.to_str().map_or(Ok(path.clone()), parse))
}

/// `run --qmp`
pub fn qmp_listener(text: &str) -> Parsed {
    listener(text, "as in --qmp vm.sock")
}

/// `run --gdb`
pub fn gdb_listener(text: &str) -> Parsed {
    let example = "as in --gdb gdb.sock, and tell gdb `target remote gdb.sock`";
    listener(text, example)
}

/// A client's `--qmp`, which may be just what the VM was given.
pub fn qmp_client(text: &str) -> Parsed {
    Ok(socket(text, "as in --qmp vm.sock")?.0)
}

fn listener(text: &str, example: &str) -> Parsed {
    match socket(text, example)? {
        (path, false) => Ok(path),
        (_, true) => Err(
            "a VM does not wait for a client; write ,server,nowait, and add --paused to hold the guest"
                .into(),
        ),
    }
}

/// Also tells whether QEMU would wait for a client before it starts.
fn socket(text: &str, example: &str) -> Result<(PathBuf, bool), String> {
    let address = ["unix://", "unix:"]
        .iter()
        .find_map(|p| text.strip_prefix(p));
    let (mut path, mut is_server, mut waits) = (address.unwrap_or(text), false, None);
    // A path may hold commas too, so only known words count as options.
    while let Some((rest, option)) = path.rsplit_once(',') {
        match option {
            "server" | "server=on" => is_server = true,
            "nowait" | "wait=off" => waits = Some(false),
            "wait" | "wait=on" => waits = Some(true),
            _ if address.is_none() => break,
            _ => {
                return Err(format!(
                    "{option:?} is not served; write unix:PATH,server,nowait"
                ));
            }
        }
        path = rest;
    }
    let is_port = text.parse::<u16>().is_ok_and(|port| port >= 1024);
    let is_foreign = is_backend(text) || is_port || host(path).is_some() || text.starts_with('@');
    if path.is_empty() || address.is_none() && is_foreign {
        return Err(format!(
            "only Unix sockets are served; give a path, {example} (./{text} is a socket of this name)"
        ));
    }
    Ok((path.into(), waits.unwrap_or(is_server)))
}

fn is_backend(text: &str) -> bool {
    let word = text.split([':', ',']).next().unwrap_or(text);
    BACKENDS.contains(&word) || PREFIXES.iter().any(|prefix| text.starts_with(prefix))
}

/// The host of `HOST:PORT`, which may be empty.
fn host(text: &str) -> Option<&str> {
    let (host, port) = text.rsplit_once(':')?;
    (port.parse::<u16>().is_ok() && !host.contains('/')).then(|| host.trim_matches(['[', ']']))
}

pub fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    let extension = path.extension().unwrap_or_default();
    extensions.iter().any(|e| extension.eq_ignore_ascii_case(e))
}

/// `--serial` and `--trace`. Standard output becomes [`STDOUT`].
pub fn output(text: &str) -> Parsed {
    let name = text.strip_prefix("mon:").unwrap_or(text);
    let file = ["file:", "file="].iter().find_map(|p| name.strip_prefix(p));
    // Any other host is more likely a log with a time in its name.
    let is_address =
        |host: &str| ["", "localhost"].contains(&host) || host.parse::<IpAddr>().is_ok();
    let path = Path::new(match (name, file) {
        (STDOUT | "stdio" | "stdout", _) => STDOUT,
        ("stderr", _) => "/dev/stderr",
        ("null" | "none", _) => "/dev/null",
        (_, Some(file)) if !file.is_empty() => file,
        _ if is_backend(text) || host(text).is_some_and(is_address) => {
            return Err(format!(
                "it is not served; give a file, a FIFO, or - for standard output (./{text} is a file of this name)"
            ));
        }
        _ => text,
    });
    if has_extension(path, COMPRESSED) {
        return Err(
            "no output is compressed; name a plain file, and compress it afterwards".into(),
        );
    }
    Ok(path.into())
}

/// `--dump-dtb`
pub fn device_tree(text: &str) -> Parsed {
    if has_extension(text.as_ref(), &["dts", "dtsi"]) {
        return Err(
            "the tree is binary; name a .dtb file, or use `--dump-dtb - | dtc -I dtb`".into(),
        );
    }
    output(text)
}

/// `profile -o`
pub fn profile(text: &str) -> Parsed {
    let path = Path::new(text);
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let is_foreign = ["perf.data", "callgrind.out", "gmon.out"]
        .iter()
        .any(|start| name.starts_with(start))
        || has_extension(path, FOREIGN_PROFILES)
        || has_extension(path, COMPRESSED);
    if is_foreign && !has_extension(path, &["svg", "folded", "txt"]) {
        return Err(
            "that format is not written; name a .svg file for a flame graph, or a .folded file for folded stacks"
                .into(),
        );
    }
    output(text)
}

/// The file of `snapshot` and `dump`.
pub fn regular_file(text: &str) -> Parsed {
    if !text.starts_with("file:") && (is_backend(text) || ["stdout", "stderr"].contains(&text)) {
        return Err(format!(
            "it is written with holes, so name a regular file (./{text} is a file of this name)"
        ));
    }
    output(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn check(parse: fn(&str) -> Parsed, same: &str, meant: &[(&str, &str)], refused: &str) {
        let same = same.split_whitespace().map(|text| (text, text));
        for (text, path) in same.chain(meant.iter().copied()) {
            assert_eq!(parse(text), Ok(path.into()), "{text}");
        }
        for text in refused.split_whitespace() {
            assert!(parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sockets() {
        check(
            qmp_listener,
            "vm.sock a,b 1 ./:1234 ./stdio /run/vm:1 nullable unix.sock",
            &[
                ("unix:/run/q", "/run/q"),
                ("unix://q", "q"),
                ("q,server,nowait", "q"),
                ("unix:stdio,wait=off,server=on", "stdio"),
            ],
            ":1234 1234 board:1234 [::1]:1234 localhost:1,server,nowait tcp::1234 - stdio pty none \
             mon:stdio chardev:c0 @abstract unix: unix:q,abstract=on unix:q,server unix:q,wait=on",
        );
        check(qmp_client, "", &[("unix:q,server", "q")], "tcp:host:1");
    }

    #[test]
    fn outputs() {
        check(
            output,
            "- log log-12:30 ./pty /dev/ttyUSB0 none.log 20270104",
            &[
                ("mon:stdio", "-"),
                ("file:null", "null"),
                ("file=t", "t"),
                ("none", "/dev/null"),
            ],
            "pty vc:80x24 stdio,signal=off file: mon:pty unix:s,server pipe:p udp::1 :4321 \
             127.0.0.1:4321 enable=sse* log.gz",
        );
        check(
            profile,
            "- out out.folded a.SVG stacks.txt perf.data.svg data/out",
            &[],
            "perf.data perf.data.old a/cpu.pprof p.pb.gz p.JSON flame.html flame.png callgrind.out.1",
        );
        check(
            regular_file,
            "vm.snap /dev/shm/vm.snap",
            &[("file:core", "core"), ("file:/dev/shm/c", "/dev/shm/c")],
            "- stdio null fd:3 exec:gzip core.zst",
        );
    }
}
