"""Prints the release and the tasks of the Linux kernel in a dump, as drgn reads them.

Debian's debug information is too large to fetch for a quick test. So the symbols come from the
dump's own kallsyms, which drgn finds through VMCOREINFO, and three offsets in a task are found by
looking.
"""

import sys

import drgn  # type: ignore[import-not-found]
from drgn.helpers.linux.kallsyms import load_vmlinux_kallsyms  # type: ignore[import-not-found]

program = drgn.Program()
program.set_core_dump(sys.argv[1])
assert program.flags & drgn.ProgramFlags.IS_LINUX_KERNEL
print(program["UTS_RELEASE"].string_().decode())

first = load_vmlinux_kallsyms(program)(program, "init_task", None, True)[0].address
name_at = program.read(first, 8192).index(b"swapper/0\0")


def name(task: int) -> str:
    field: bytes = program.read(task + name_at, 16)
    return field.split(b"\0")[0].decode(errors="replace")


def ring(offset: int) -> list[int]:
    """The other tasks on the list whose links are at `offset`, or none if it is no list of tasks."""
    tasks = [first]
    try:
        while len(tasks) < 1000:
            task = program.read_word(tasks[-1] + offset) - offset
            if task == first:
                return tasks[1:]
            tasks.append(task)
    except (drgn.FaultError, OverflowError):
        pass
    return []


tasks = max((ring(offset) for offset in range(0, name_at, 8)), key=len)
pid_at = next(
    offset
    for offset in range(0, name_at, 4)
    if [program.read_u32(task + offset) for task in [first, *tasks[:3]]] == [0, 1, 2, 3]
)
for task in tasks:
    print(program.read_u32(task + pid_at), name(task))
