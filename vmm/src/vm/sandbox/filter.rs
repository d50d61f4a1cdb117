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

#[derive(Clone, Debug)]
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

/// Runs `then`, which ends in a return, if the test holds; otherwise goes on behind it.
fn when(test: u32, k: u32, then: Vec<sock_filter>) -> Vec<sock_filter> {
    let jf = then.len().try_into().expect("the policy is short");
    [
        vec![sock_filter {
            jf,
            ..op(BPF_JMP | test, k)
        }],
        then,
    ]
    .concat()
}

/// A call with no rule is forbidden. The first rule is the hottest, and is judged before the
/// architecture: it must be a call that has the same number and meaning on RV32.
pub fn compile(rules: &[(u32, Rule)]) -> Vec<sock_filter> {
    let (hottest, rest) = rules.split_at(1);
    let mut rest = rest.to_vec();
    rest.sort_by_key(|&(number, _)| number);
    let foreign = sock_filter {
        jt: 1,
        ..op(BPF_JMP | BPF_JEQ, AUDIT_ARCH_RISCV64)
    };
    let architecture = vec![
        load(ARCHITECTURE),
        foreign,
        op(BPF_RET, FORBID),
        load(NUMBER),
    ];
    [
        vec![load(NUMBER)],
        try_each(hottest),
        architecture,
        bisect(&rest),
    ]
    .concat()
}

fn try_each(rules: &[(u32, Rule)]) -> Vec<sock_filter> {
    rules
        .iter()
        .flat_map(|(number, rule)| when(BPF_JEQ, *number, decide(rule)))
        .collect()
}

fn bisect(rules: &[(u32, Rule)]) -> Vec<sock_filter> {
    if rules.len() <= 4 {
        return [try_each(rules), vec![op(BPF_RET, FORBID)]].concat();
    }
    let (low, high) = rules.split_at(rules.len() / 2);
    [when(BPF_JGE, high[0].0, bisect(high)), bisect(low)].concat()
}

fn decide(rule: &Rule) -> Vec<sock_filter> {
    match rule {
        Rule::Allow => vec![op(BPF_RET, ALLOW)],
        Rule::Fail(errno) => vec![op(BPF_RET, libc::SECCOMP_RET_ERRNO | errno.unsigned_abs())],
        Rule::AllowIf(argument, patterns) => {
            let check = |&Pattern { mask, value }| {
                let masking = (mask != u32::MAX).then(|| op(BPF_ALU | BPF_AND, mask));
                let fetch = [load(ARGUMENTS + 8 * argument)].into_iter().chain(masking);
                fetch.chain(when(BPF_JEQ, value, vec![op(BPF_RET, ALLOW)]))
            };
            patterns
                .iter()
                .flat_map(check)
                .chain([op(BPF_RET, FORBID)])
                .collect()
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
        let rules = super::super::policy::rules();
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
