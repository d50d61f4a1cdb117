//! Guests of a few instructions, as flat files.

use std::fs;

use integration::{Outcome, run, temp_dir};

const T0: u32 = 5;
const T1: u32 = 6;
const A0: u32 = 10;

pub const SYSTEM_RESET: u32 = 0x5352_5354;
pub const DEBUG_CONSOLE: u32 = 0x4442_434e;
pub const SSE_ALIAS: u32 = 0x0853_5345;
pub const PMU_ALIAS: u32 = 0x0850_4d55;
pub const UART: u32 = 0x1000_0000;
/// Neither RAM nor a device.
pub const NOWHERE: u32 = 0x6000_0000;

#[derive(Default)]
pub struct Flat(Vec<u32>);

impl Flat {
    fn then(mut self, instruction: u32) -> Self {
        self.0.push(instruction);
        self
    }

    /// `lui` and `addi`, for values below 2^31.
    fn set(self, register: u32, value: u32) -> Self {
        self.then((value + 0x800) & !0xfff | register << 7 | 0x37)
            .then(value << 20 | register << 15 | register << 7 | 0x13)
    }

    pub fn ecall(mut self, extension: u32, function: u32, args: &[u32]) -> Self {
        for (register, &value) in (A0..).zip(args) {
            self = self.set(register, value);
        }
        self.set(A0 + 6, function).set(A0 + 7, extension).then(0x73)
    }

    pub fn store_byte(self, address: u32, byte: u8) -> Self {
        let sb = T1 << 20 | T0 << 15 | 0x23;
        self.set(T0, address).set(T1, byte.into()).then(sb)
    }

    pub fn load(self, address: u32) -> Self {
        let ld = T0 << 15 | 3 << 12 | T1 << 7 | 0x03;
        self.set(T0, address).then(ld)
    }

    pub fn atomic_add(self, address: u32) -> Self {
        let amoadd_d = T1 << 20 | T0 << 15 | 3 << 12 | 0x2f;
        self.set(T0, address).then(amoadd_d)
    }

    pub fn jump(self, address: u32) -> Self {
        self.set(T0, address).then(T0 << 15 | 0x67)
    }

    /// Prints the digit that is the last call's error code, negated.
    pub fn print_error(self) -> Self {
        let sub = 0x20 << 25 | A0 << 20 | T1 << 15 | A0 << 7 | 0x33;
        self.set(T1, b'0'.into())
            .then(sub)
            .ecall(DEBUG_CONSOLE, 2, &[])
    }

    /// Runs it, and then a call to power off.
    pub fn run(self) -> Outcome {
        let code = self.ecall(SYSTEM_RESET, 0, &[0, 0]).0;
        let code: Vec<_> = code.into_iter().flat_map(u32::to_le_bytes).collect();
        let dir = temp_dir();
        let path = dir.path().join("guest.bin");
        fs::write(&path, code).unwrap();
        run(&["--kernel", path.to_str().unwrap()])
    }
}
