//! The Hartbreak VMM. `docs/architecture.md` describes it.
//!
//! Each module uses only those that come before it here. All of it builds, and has its unit tests
//! run, on any Linux machine; [`kvm::open`] refuses one that is not RISC-V.

pub mod sys;

pub mod config;

pub mod arch;

pub mod memory;

pub mod kvm;

pub mod devices;

pub mod boot;

pub mod events;

pub mod vcpu;

pub mod machine;

pub mod snapshot;

pub mod inspect;

pub mod debug;

pub mod qmp;

pub mod event_loop;

pub mod cli;
