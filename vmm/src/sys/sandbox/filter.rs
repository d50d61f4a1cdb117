//! Compiles rules to a seccomp filter that is cheap both to install and to run.
//!
//! At install the kernel runs a filter once for every system call number, to cache those that are
//! always allowed; and Debian interprets it for every ioctl, fifteen times an event. seccompiler's
//! linear chain is dear on both counts. This one puts one call first and bisects the rest.

use std::io;

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, BPF_W, sock_filter,
};

const AUDIT_ARCH_RISCV64: u32 = 0xc000_00f3;

/// Offsets in `seccomp_data`.
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
const ARGUMENTS: u32 = 16;

const ALLOW: u32 = libc::SECCOMP_RET_ALLOW;
const FORBID: u32 = libc::SECCOMP_RET_TRAP;

#[derive(Debug)]
pub enum Rule {
    Allow,
    /// The call fails with this error, for those that a library merely tries.
    Fail(i32),
    /// Allowed if the low half of this argument matches one of the patterns, tried in order.
    AllowIf(u32, Vec<Pattern>),
}

/// Matches where the bits of `mask` are those of `value`.
#[derive(Clone, Copy, Debug)]
pub struct Pattern {
    pub mask: u32,
    pub value: u32,
}

fn op(code: u32, k: u32) -> sock_filter {
    sock_filter {
        code: code.try_into().expect("opcodes are one byte"),
        jt: 0,
        jf: 0,
        k,
    }
}

fn load(offset: u32) -> sock_filter {
    op(BPF_LD | BPF_W | BPF_ABS, offset)
}

/// A call with no rule is forbidden. The first rule is the hottest, and is judged before the
/// architecture: it must be a call that has the same number and meaning on RV32.
pub fn compile(rules: &[(u32, Rule)]) -> Vec<sock_filter> {
    let (hottest, rest) = rules.split_at(1);
    let mut rest = Vec::from_iter(rest);
    rest.sort_unstable_by_key(|&&(number, _)| number);
    let mut filter = Filter(vec![load(NUMBER)]);
    filter.try_each(hottest);
    filter.0.push(load(ARCHITECTURE));
    filter.0.push(sock_filter {
        jt: 1,
        ..op(BPF_JMP | BPF_JEQ, AUDIT_ARCH_RISCV64)
    });
    filter.end(FORBID);
    filter.0.push(load(NUMBER));
    filter.bisect(&rest);
    filter.0
}

struct Filter(Vec<sock_filter>);

impl Filter {
    fn end(&mut self, verdict: u32) {
        self.0.push(op(BPF_RET, verdict));
    }

    /// Runs what `then` adds, which ends in a return, if the test holds; otherwise goes on behind it.
    fn when(&mut self, test: u32, k: u32, then: impl FnOnce(&mut Self)) {
        let jump = self.0.len();
        self.0.push(op(BPF_JMP | test, k));
        then(self);
        self.0[jump].jf = (self.0.len() - jump - 1)
            .try_into()
            .expect("the policy is short");
    }

    fn try_each<'a>(&mut self, rules: impl IntoIterator<Item = &'a (u32, Rule)>) {
        for (number, rule) in rules {
            self.when(BPF_JEQ, *number, |filter| filter.decide(rule));
        }
    }

    fn bisect(&mut self, rules: &[&(u32, Rule)]) {
        if rules.len() <= 4 {
            self.try_each(rules.iter().copied());
            return self.end(FORBID);
        }
        let (low, high) = rules.split_at(rules.len() / 2);
        self.when(BPF_JGE, high[0].0, |filter| filter.bisect(high));
        self.bisect(low);
    }

    fn decide(&mut self, rule: &Rule) {
        match rule {
            Rule::Allow => self.end(ALLOW),
            Rule::Fail(errno) => self.end(libc::SECCOMP_RET_ERRNO | errno.unsigned_abs()),
            Rule::AllowIf(argument, patterns) => {
                let mut loaded = false;
                for &Pattern { mask, value } in patterns {
                    if !loaded {
                        self.0.push(load(ARGUMENTS + 8 * argument));
                    }
                    loaded = mask == u32::MAX;
                    if !loaded {
                        self.0.push(op(BPF_ALU | BPF_AND, mask));
                    }
                    self.when(BPF_JEQ, value, |filter| filter.end(ALLOW));
                }
                self.end(FORBID);
            }
        }
    }
}

/// Puts the filter on every thread, for good.
pub fn install(filter: &[sock_filter]) -> io::Result<()> {
    let len = filter.len().try_into().map_err(io::Error::other)?;
    let program = libc::sock_fprog {
        len,
        filter: filter.as_ptr().cast_mut(),
    };
    // SAFETY: the kernel only reads the program, which is live.
    let installed = unsafe {
        libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1_u64, 0_u64, 0_u64, 0_u64) == 0
            && libc::syscall(
                libc::SYS_seccomp,
                libc::SECCOMP_SET_MODE_FILTER,
                libc::SECCOMP_FILTER_FLAG_TSYNC,
                &raw const program,
            ) == 0
    };
    if installed {
        Ok(())
    } else {
        Err(io::Error::last_os_error())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Classic BPF, as far as we use it, over a `seccomp_data` of 32-bit words.
    fn verdict(filter: &[sock_filter], data: &[u32; 16]) -> u32 {
        let (mut at, mut accumulator) = (0, 0);
        loop {
            let sock_filter { code, jt, jf, k } = filter[at];
            let jump = |holds| usize::from(if holds { jt } else { jf });
            at += 1;
            match code {
                0x20 => accumulator = data[k as usize / 4],
                0x54 => accumulator &= k,
                0x15 => at += jump(accumulator == k),
                0x35 => at += jump(accumulator >= k),
                0x06 => return k,
                _ => panic!("unknown opcode {code:#x}"),
            }
        }
    }

    #[test]
    fn the_filter_decides_every_call_as_the_policy_says() {
        let rules = super::super::policy::rules(0x4010_aeac);
        let filter = compile(&rules);
        let patterns = rules.iter().flat_map(|(_, rule)| match rule {
            Rule::AllowIf(_, patterns) => &patterns[..],
            _ => &[],
        });
        let values: Vec<_> = patterns
            .flat_map(|pattern| [pattern.value, !pattern.value])
            .collect();
        for (number, &value) in
            (0..500).flat_map(|number| values.iter().map(move |value| (number, value)))
        {
            let mut data = [0xdead_beef; 16];
            (data[0], data[1]) = (number, AUDIT_ARCH_RISCV64);
            let expected = match rules.iter().find(|rule| rule.0 == number) {
                None => FORBID,
                Some((_, Rule::Allow)) => ALLOW,
                Some((_, Rule::Fail(errno))) => libc::SECCOMP_RET_ERRNO | errno.unsigned_abs(),
                Some((_, Rule::AllowIf(argument, patterns))) => {
                    data[4 + 2 * *argument as usize] = value;
                    if patterns
                        .iter()
                        .any(|pattern| value & pattern.mask == pattern.value)
                    {
                        ALLOW
                    } else {
                        FORBID
                    }
                }
            };
            assert_eq!(
                verdict(&filter, &data),
                expected,
                "call {number}, argument {value:#x}"
            );
            data[1] = 0x4000_00f3;
            let expected = if number == rules[0].0 {
                expected
            } else {
                FORBID
            };
            assert_eq!(verdict(&filter, &data), expected, "call {number} from RV32");
        }
    }
}
