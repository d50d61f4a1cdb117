//! Guest memory: its regions, which pages are in use, and what backs them.

pub mod backing;
pub mod image;
pub mod lease;
pub mod pages;
mod ram;

pub use self::ram::GuestRam;
