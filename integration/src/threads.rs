//! What a process's threads are doing, by the letters that `ps` shows.

use std::fs;

use crate::{Process, eventually};

/// The name and the state of each thread.
fn states(process: &Process) -> Vec<(String, char)> {
    let tasks = fs::read_dir(format!("/proc/{}/task", process.id())).unwrap();
    let parse = |task: fs::DirEntry| {
        let stat = fs::read_to_string(task.path().join("stat")).ok()?;
        let (name, rest) = stat.split_once('(')?.1.rsplit_once(") ")?;
        Some((name.to_owned(), rest.chars().next()?))
    };
    tasks.flatten().filter_map(parse).collect()
}

/// The state of the first thread with this name.
pub fn state(process: &Process, name: &str) -> Option<char> {
    let mut states = states(process).into_iter();
    states.find_map(|(other, state)| (other == name).then_some(state))
}

#[track_caller]
pub fn wait_for(process: &Process, name: &str, wanted: char) {
    eventually(&format!("the thread {name} is in state {wanted}"), || {
        state(process, name) == Some(wanted)
    });
}

/// Sends SIGSTOP, and waits until every thread has stopped.
#[track_caller]
pub fn stop(process: &mut Process) {
    process.signal(libc::SIGSTOP);
    eventually("every thread stops", || {
        states(process).iter().all(|&(_, state)| state == 'T')
    });
}
