# Copies between the variables, at t0, and their first values, at t1.
.macro COPY_VARIABLES from, to
    la      t0, __percpu_start
    la      t1, __first_state + 8
    la      t2, __data_end
1:  ld      t3, (\from)
    sd      t3, (\to)
    addi    t0, t0, 8
    addi    t1, t1, 8
    bltu    t0, t2, 1b
.endm

# The first thing that the kernel does, with a1 = the device tree. It needs no stack.
FUNCTION keep_first_state
    sd      a1, __first_state, t0
    COPY_VARIABLES t0, t1
    ret
END keep_first_state

# a0 = this hart's ID.
FUNCTION start_again
    csrw    sstatus, zero
    csrw    sie, zero
    csrw    satp, zero
    sfence.vma
    COPY_VARIABLES t1, t0
    li      t0, 1
    sb      t0, {RESTARTED}, t1
    ld      a1, __first_state
    tail    _start
END start_again
