//! A client's bytes, through the real socket and server and into the arguments of every command.

use std::cell::RefCell;
use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::rc::Rc;

use event_manager::{EventManager, SubscriberId, SubscriberOps};
use serde_json::{Value, json};
use tempfile::TempDir;
use vmm::qmp::{Command, Error, Framer, Request, Server, schema};
use vmm::sys::socket::Socket;
use vmm::{debug, inspect};

/// What a socket takes without a reader.
const MAX_INPUT: usize = 64 << 10;

struct Host {
    server: Rc<RefCell<Server>>,
    id: SubscriberId,
    events: EventManager<Rc<RefCell<Server>>>,
    folder: TempDir,
}

thread_local! {
    static HOST: RefCell<Host> = RefCell::new(Host::new());
}

impl Host {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let socket = Socket::bind(&folder.path().join("qmp")).unwrap();
        let server = Rc::new(RefCell::new(Server::new(socket)));
        let mut events = EventManager::new().unwrap();
        Self {
            id: events.add_subscriber(server.clone()),
            server,
            events,
            folder,
        }
    }

    /// Returns all that the server says to a client that sends `input` and then ends its side.
    fn converse(&mut self, input: &[u8]) -> String {
        let mut client = UnixStream::connect(self.folder.path().join("qmp")).unwrap();
        client.write_all(input).unwrap();
        client.shutdown(Shutdown::Write).unwrap();
        client.set_nonblocking(true).unwrap();
        let mut output = Vec::new();
        loop {
            self.events.run_with_timeout(0).unwrap();
            let mut server = self.server.borrow_mut();
            for Request { caller, command } in server.requests() {
                server.reply(caller, answer(&command));
            }
            server.watch(&mut self.events.event_ops(self.id).unwrap());
            match client.read_to_end(&mut output) {
                Ok(_) => return String::from_utf8(output).unwrap(),
                Err(error) => assert_eq!(error.kind(), ErrorKind::WouldBlock),
            }
        }
    }
}

fn answer(command: &Command) -> Result<Value, Error> {
    Ok(match command.name.as_str() {
        "inject-sse" => json!(command.arguments::<schema::Inject>()?),
        "inject-storm" => json!(command.arguments::<schema::Storm>()?),
        "inject-memory-error" => json!(command.arguments::<schema::MemoryError>()?),
        "inject-sse-at" => json!(command.arguments::<debug::schema::InjectAt>()?),
        "sweep-sse" => json!(command.arguments::<debug::schema::Sweep>()?),
        "profile" => json!(command.arguments::<inspect::schema::Profile>()?),
        "job-cancel" => json!(command.arguments::<schema::JobId>()?),
        "save-snapshot" => json!(command.arguments::<schema::SaveSnapshot>()?),
        "dump-guest-memory" => json!(command.arguments::<schema::DumpGuestMemory>()?),
        _ => json!(command.no_arguments()?),
    })
}

pub fn run(input: &[u8]) -> bool {
    let input = &input[..input.len().min(MAX_INPUT)];
    let output = HOST.with_borrow_mut(|host| host.converse(input));
    assert!(output.is_ascii());
    let lines = output.split_terminator("\r\n").skip(1);
    let replies: Vec<Value> = lines.map(|line| line.parse().unwrap()).collect();

    // Every message gets one reply, a torn one at the end too.
    let mut framer = Framer::default();
    let whole = input
        .iter()
        .chain(b" ")
        .filter_map(|&byte| framer.push(byte));
    assert_eq!(
        replies.len(),
        whole.count() + framer.finish().iter().count()
    );
    replies
        .iter()
        .filter_map(|reply| reply.get("return"))
        .count()
        > 1
}

pub fn seeds() -> Vec<Vec<u8>> {
    let storm = json!({"event": 0xffff_8000_u32, "count": 9, "rate": 0.5, "job-id": "é"});
    let commands = [
        (
            "inject-sse",
            json!({"event": "LOCAL_SOFTWARE", "hart": 1, "wait": true, "counter": 0}),
        ),
        ("inject-storm", storm),
        (
            "inject-sse-at",
            json!({"event": "0x1", "address": 2, "function": 0}),
        ),
        (
            "sweep-sse",
            json!({"event": 0, "ranges": [{"address": 2, "length": 4}]}),
        ),
        (
            "inject-memory-error",
            json!({"address": 1, "severity": "fatal", "timeout": 1e3}),
        ),
        (
            "profile",
            json!({"rate": 99, "duration": 1, "harts": [0, 1], "pc-only": true}),
        ),
        ("job-cancel", json!({"id": "\"'\n"})),
        ("save-snapshot", json!({"fdname": "a", "resume": false})),
        (
            "dump-guest-memory",
            json!({"protocol": "fd:a", "paging": true, "format": "elf"}),
        ),
    ];
    let seed = |(name, arguments)| {
        let negotiate = "{'execute':'qmp_capabilities','arguments':{'enable':[]}}";
        let descriptor = "{'execute':'getfd','arguments':{'fdname':'a'}}";
        let command = json!({"execute": name, "arguments": arguments, "id": [{"😀": null}]});
        format!("{negotiate}\r\n{descriptor}{command}").into_bytes()
    };
    commands.map(seed).into()
}
