//! How QMP's messages are cut from the stream, and what becomes of broken ones.

use std::net::Shutdown;

use integration::{Qmp, json};

use crate::{inject_target, paused, status};

fn query(id: impl Into<integration::Value>) -> String {
    json!({"execute": "query-status", "id": id.into()}).to_string()
}

#[test]
fn messages_may_touch_or_have_any_white_space_between_them() {
    let mut vm = paused();
    let mut qmp = vm.qmp();
    for separator in ["", "\n", "\r\n", " \t\n\n"] {
        qmp.send([query(1), query(2), query(3)].join(separator));
        for id in 1..=3 {
            let expected = json!({"id": id, "return": {"running": false, "status": "prelaunch"}});
            assert_eq!(qmp.reply(), expected);
        }
    }
}

#[test]
fn a_message_may_span_lines_and_arrive_byte_by_byte() {
    let mut vm = paused();
    let (mut qmp, mut other) = (vm.qmp(), vm.qmp());
    for byte in "{\r\n \"execute\": \"query-status\",\r\n \"id\": \"}\\\"é{\"\r\n}".bytes() {
        qmp.send([byte]);
        // A round trip, by the end of which the server has read that byte alone.
        status(&mut other);
    }
    assert_eq!(qmp.reply()["id"], "}\"é{");
}

#[test]
fn any_id_comes_back_with_results_and_with_errors() {
    let mut vm = paused();
    let mut qmp = vm.qmp();
    for id in [
        json!(0),
        json!(-1.5),
        json!("x"),
        json!(null),
        json!([1, {"a": true}]),
    ] {
        for (command, key) in [("query-status", "return"), ("levitate", "error")] {
            qmp.send(json!({"execute": command, "id": id}).to_string());
            let reply = qmp.reply();
            assert!(
                reply.get("id") == Some(&id) && reply.get(key).is_some(),
                "{reply}"
            );
        }
    }
    qmp.send("{'execute': 'query-status'}");
    let reply = qmp.reply();
    assert!(
        reply.get("id").is_none() && reply.get("return").is_some(),
        "{reply}"
    );
}

#[test]
fn each_malformed_message_gets_one_error_and_the_vm_runs_on() {
    let mut vm = inject_target();
    let mut qmp = vm.qmp();
    let deep = format!("{}{}", "[".repeat(50_000), "]".repeat(50_000));
    let long = query("x".repeat(1 << 20));
    let messages: &[&[u8]] = &[
        b"quit\n",
        b"42\n",
        b"}\n",
        b"[]",
        b"{}",
        b"{\"execute\" \"quit\"}",
        b"{\"execute\": \"quit\",}",
        b"{execute: quit}",
        b"{\"execute\": 1}",
        b"{\"execute\": \"quit\", \"arguments\": []}",
        b"{\"execute\": \"quit\", \"extra\": 1}",
        b"{\"execute\": \"\xc3\x28\"}",
        b"{\"execute\": \"\\ud800\"}",
        b"{\"execute\": \"quit\"\xff",
        b"{\"execute\": [\0",
        deep.as_bytes(),
        long.as_bytes(),
    ];
    for message in messages {
        let shown = String::from_utf8_lossy(&message[..message.len().min(60)]);
        qmp.send(message);
        let error = qmp.result().expect_err(&shown);
        assert_eq!(error.class, "GenericError", "{shown}");
        qmp.send(query("next"));
        assert_eq!(qmp.reply()["id"], "next", "{shown}");
    }
    qmp.call("inject-sse", json!({"event": "local-software"}));
    vm.wait_for("local-software on 0");
}

#[test]
fn a_client_that_shuts_its_sending_side_still_gets_its_replies() {
    let mut vm = paused();
    let mut qmp = vm.qmp();
    qmp.send(query(1) + "{\"execute\": \"quit\"");
    qmp.stream().shutdown(Shutdown::Write).unwrap();
    assert_eq!(qmp.reply()["id"], 1);
    assert_eq!(qmp.result().unwrap_err().class, "GenericError");
    assert_eq!(qmp.receive(), None);
    assert_eq!(status(&mut vm.qmp()), "prelaunch");
}

#[test]
fn clients_that_leave_at_any_point_disturb_nobody() {
    let mut vm = inject_target();
    let mut stays = vm.qmp();
    let wait = json!({"event": "local-software", "hart": 1, "wait": true, "timeout": 600});
    let wait = json!({"execute": "inject-sse", "arguments": wait}).to_string();
    // More rounds than the server takes clients, so that a place that is never freed shows.
    for _ in 0..70 {
        drop(vm.connect());
        for farewell in ["{\"execute\": \"qu", &query(1), &wait] {
            vm.qmp().send(farewell);
        }
    }
    assert_eq!(status(&mut stays), "running");
}

#[test]
fn several_clients_at_once_each_get_their_own_replies_in_order() {
    let mut vm = paused();
    let mut clients: Vec<Qmp> = (0..8).map(|_| vm.qmp()).collect();
    for round in 0..20 {
        for (index, client) in clients.iter_mut().enumerate() {
            client.send(query(json!([index, round])));
        }
    }
    for (index, client) in clients.iter_mut().enumerate().rev() {
        for round in 0..20 {
            assert_eq!(client.reply()["id"], json!([index, round]));
        }
    }
}
