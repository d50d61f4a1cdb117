//! Events without end on 8 harts, among pauses, snapshots, harts going offline, and resets.
//!
//! Each round starts a storm on every hart and a global one, disturbs them, and audits. With
//! `--long` the rounds go on until a million events have been raised.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::time::Instant;

use integration::{Qmp, Value, Vm, eventually, json, patience, place};

use crate::hostile;

const HARTS: usize = 8;
/// The events that only we raise.
const OURS: [&str; 2] = ["local-software", "global-software"];
const FATES: [&str; 4] = ["delivered", "merged", "dropped", "pending"];
const ENDINGS: [&str; 3] = ["completed", "abandoned", "running"];
/// Every so many rounds end in a reset. The first cycle opens every descriptor.
const CYCLE: u64 = 2;

/// Sums of counts, by name.
#[derive(Debug, Default)]
struct Account(BTreeMap<&'static str, u64>);

impl Account {
    fn add(&mut self, counts: &Value) {
        let mut one = Self::default();
        for name in [&["raised"][..], &FATES, &ENDINGS].concat() {
            let flag = counts[name] == true || counts["state"] == name;
            let count = counts[name].as_u64().unwrap_or(flag.into());
            one.0.insert(name, count);
            *self.0.entry(name).or_default() += count;
        }
        assert_eq!(one.sum(&["raised"]), one.sum(&FATES), "{counts}");
    }

    fn sum(&self, names: &[&str]) -> u64 {
        names.iter().filter_map(|name| self.0.get(name)).sum()
    }
}

struct Soak {
    vm: Vm,
    qmp: Qmp,
    stormers: Vec<Qmp>,
    /// What our storms and single raises were told.
    sent: Account,
    /// How many of our events had been delivered when the guest last booted.
    delivered_at_boot: u64,
    hart_stops: usize,
}

impl Soak {
    /// The VM's counts of all events, and of ours.
    fn accounts(&mut self) -> [Account; 2] {
        let (state, mut accounts) = (
            self.qmp.call("query-sse", json!({})),
            [(); 2].map(|()| Account::default()),
        );
        let locals = state["harts"]
            .as_array()
            .unwrap()
            .iter()
            .map(|hart| &hart["events"]);
        for event in locals
            .chain([&state["global"]])
            .flat_map(|list| list.as_array().unwrap())
        {
            accounts[0].add(event);
            if OURS.iter().any(|&name| event["event"] == name) {
                accounts[1].add(event);
            }
        }
        assert_eq!(accounts[0].sum(&["delivered"]), accounts[0].sum(&ENDINGS));
        accounts
    }

    fn round(&mut self, count: u64, reset: bool) {
        for (index, stormer) in self.stormers.iter_mut().enumerate() {
            let (event, timeout) = (OURS[index / HARTS], patience().as_secs());
            // One storm does not wait for handlers, so that raises merge.
            let rate = (index == 1).then_some(2000);
            let storm = json!({"event": event, "hart": index % HARTS, "count": count, "rate": rate, "timeout": timeout});
            stormer.send(json!({"execute": "inject-storm", "arguments": storm}).to_string());
        }
        self.qmp.call("stop", json!({}));
        self.accounts();
        self.qmp.call("cont", json!({}));
        let before = self.accounts()[1].sum(&["raised"]);
        let half = (self.sent.sum(&["raised"]) + count * HARTS as u64 / 2).max(before);
        eventually("the storms are half over", || {
            self.accounts()[1].sum(&["raised"]) >= half
        });
        self.snapshot();
        if reset {
            self.reset();
        }
        for stormer in &mut self.stormers {
            let report = stormer.result().unwrap();
            assert!(
                report["raised"] == count && report["stuck"].is_null(),
                "{report}"
            );
            self.sent.add(&report);
            stormer.events.clear();
        }
    }

    fn snapshot(&mut self) {
        let (path, name) = (self.vm.path("snapshot"), || json!({"fdname": "file"}));
        let file = File::create(&path).unwrap();
        self.qmp.call_with_fd("getfd", name(), file).unwrap();
        assert!(self.qmp.call("save-snapshot", name())["stored"].as_u64() > Some(0));
    }

    /// Paused, so that the counts stand still, and with a raise that the reset is sure to drop.
    fn reset(&mut self) {
        self.qmp.call("stop", json!({}));
        self.qmp
            .call("inject-sse", json!({"event": "local-low-ras"}));
        self.qmp.call("system_reset", json!({}));
        self.delivered_at_boot = self.accounts()[1].sum(&["delivered"]);
        self.qmp.call("cont", json!({}));
        self.vm.wait_for("ready");
    }

    /// Between rounds, the clients, the VMM and the guest must all tell the same story.
    fn audit(&mut self) -> Account {
        let [all, ours] = self.accounts();
        for name in [&["raised", "completed"][..], &FATES].concat() {
            assert_eq!(
                ours.sum(&[name]),
                self.sent.sum(&[name]),
                "{name}: {ours:?}"
            );
        }
        self.qmp
            .call("inject-sse", json!({"event": "global-high-ras"}));
        let handled = ours.sum(&["delivered"]) - self.delivered_at_boot;
        assert_eq!(self.vm.wait_for("handled"), format!("handled {handled}"));
        let events = self.qmp.events.drain(..);
        self.hart_stops += events
            .filter(|event| event["event"] == "HART_STOPPED")
            .count();
        all
    }

    /// Anonymous KiB outside guest RAM, and open descriptors.
    fn footprint(&self) -> (u64, usize) {
        let process = format!("/proc/{}", self.vm.id());
        let (mut is_ram, mut anonymous) = (false, 0);
        for line in fs::read_to_string(format!("{process}/smaps"))
            .unwrap()
            .lines()
        {
            match Vec::from_iter(line.split_whitespace())[..] {
                ["Size:", size, _] => is_ram = size.parse::<u64>().unwrap() >= 256 << 10,
                ["Anonymous:", size, _] if !is_ram => anonymous += size.parse::<u64>().unwrap(),
                _ => {}
            }
        }
        (
            anonymous,
            fs::read_dir(format!("{process}/fd")).unwrap().count(),
        )
    }
}

#[test]
fn every_event_is_accounted_for_and_nothing_grows() {
    let (goal, count) = if place::long() {
        (1_000_000, 150)
    } else {
        (25_000, 12)
    };
    let mut vm = hostile("soak", HARTS);
    let mut soak = Soak {
        qmp: vm.qmp(),
        stormers: (0..=HARTS).map(|_| vm.qmp()).collect(),
        vm,
        sent: Account::default(),
        delivered_at_boot: 0,
        hart_stops: 0,
    };
    let (began, mut footprints, mut rounds) = (Instant::now(), Vec::new(), 0);
    let mut raised = Vec::new();
    let all = loop {
        rounds += 1;
        soak.round(count, rounds % CYCLE == 0);
        let all = soak.audit();
        footprints.push(soak.footprint());
        raised.push(all.sum(&["raised"]));
        if rounds % 10 == 0 {
            let (raised, now) = (all.sum(&["raised"]), footprints.last());
            println!(
                "{raised} of {goal} events in {:.0?}; KiB and descriptors: {now:?}",
                began.elapsed()
            );
        }
        if all.sum(&["raised"]) >= goal && rounds >= 6 * CYCLE && soak.hart_stops > 0 {
            break all;
        }
    };
    let settled = &footprints[usize::try_from(CYCLE).unwrap() - 1..];
    println!(
        "{rounds} pauses and snapshots, {} resets and {} hart stops in {:.0?}",
        rounds / CYCLE,
        soak.hart_stops,
        began.elapsed()
    );
    println!("all events: {:?}\nthe host's: {:?}", all.0, soak.sent.0);
    println!("KiB outside RAM and descriptors, by round: {footprints:?}");
    // A plateau: the second half's peak exceeds the first's by less than 50 bytes an event, and in
    // the long run by less than one or two.
    let half = footprints.len() / 2;
    let peak = |rounds: &[(u64, usize)]| rounds.iter().map(|now| now.0).max().unwrap();
    let growth = peak(&footprints[half..]).saturating_sub(peak(&footprints[..half])) << 10;
    let events = all.sum(&["raised"]) - raised[half - 1];
    assert!(
        growth < (50 * events).min(512 << 10),
        "{growth} bytes more after {events} events"
    );
    assert!(settled.iter().all(|now| now.1 == settled[0].1));
    assert!(FATES[..3].iter().all(|fate| all.sum(&[fate]) > 0));
    soak.qmp.call("quit", json!({}));
    assert_eq!(soak.vm.wait().success().stderr, "");
}
