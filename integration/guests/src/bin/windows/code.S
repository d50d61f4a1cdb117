.option push
.option arch, +a, +c
.text

.macro FUNCTION name
    .globl  \name
    .type   \name, @function
    .balign 4
\name:
.endm

.macro LABEL name
    .globl  \name
\name:
.endm

# An event does no harm anywhere in it. t1 shows how far it has come.
FUNCTION sound
    li      t1, 1
LABEL sound_long
    xori    t1, t1, 3
LABEL sound_reserve
2:  lr.d    t0, (a0)
LABEL sound_inside
    addi    t0, t0, 1
    sc.d    t0, t0, (a0)
    bnez    t0, 2b
LABEL sound_stored
    li      a0, 0
LABEL sound_ebreak
    c.ebreak
LABEL sound_trapped
    bnez    t1, 1f
LABEL sound_dead
    li      a0, 7
1:  ret
    .size   sound, . - sound

# Each label is the one instruction before which an event does that harm.
FUNCTION flawed
    li      t2, 1
    ld      t0, 0(a0)
    addi    t0, t0, 1
    sd      t0, 0(a0)
LABEL window_crash
    sd      t0, 8(a0)

    ld      a1, 16(a0)
LABEL window_late_crash
    sd      zero, 16(a0)

    sd      t2, 24(a0)
LABEL window_deadlock
    sd      zero, 24(a0)

    sd      t2, 32(a0)
LABEL window_clobber
    sd      zero, 32(a0)

    sd      t2, 40(a0)
LABEL window_stall
    sd      zero, 40(a0)
    ld      t0, 48(a0)
    bnez    t0, 3f

    mv      a0, a1
    ret
    .size   flawed, . - flawed

FUNCTION stall
3:  wfi
    j       3b

FUNCTION once
    sd      a0, 0(a0)
LABEL window_once
    sd      a0, 8(a0)
    ret
    .size   once, . - once

# Counts the ebreak in `sound` in a0. Any other trap jumps out of RAM, which is a crash.
FUNCTION on_trap
    csrr    t0, sepc
    la      t2, sound_ebreak
    bne     t0, t2, 1f
    csrr    t2, scause
    addi    t2, t2, -3
    bnez    t2, 1f
    addi    a0, a0, 1
    addi    t0, t0, 2
    csrw    sepc, t0
LABEL trap_return
    sret
1:  jr      zero
LABEL code_end
.option pop
