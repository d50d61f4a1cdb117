# What the assembly files share. Each of them includes this one, and they may end up side by side.
.ifndef .Lmacros
.set .Lmacros, 1

.macro FUNCTION name
    .globl  \name
    .type   \name, @function
    .balign 4
\name:
.endm

.macro END name
    .size   \name, . - \name
.endm

# Stores (sd) or loads (ld) the frame's registers, all but sp, gp and tp.
.macro FRAME_REGISTERS op
    .irp n, 1,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31
    \op     x\n, \n * 8(sp)
    .endr
.endm

# Stores or loads what a function must preserve, in 14 words at sp.
.macro CALLEE_REGISTERS op
    .irp n, 0,1,2,3,4,5,6,7,8,9,10,11
    \op     s\n, \n * 8(sp)
    .endr
    \op     ra, 12 * 8(sp)
.endm

# Finishes the frame at sp. Needs tp.
.macro OPEN_FRAME
    csrr    t0, sstatus
    sd      t0, {FRAME_SSTATUS}(sp)
    csrr    t0, sepc
    sd      t0, {FRAME_PC}(sp)
    sd      s0, {FRAME_FP}(sp)
    addi    s0, sp, {FRAME_SIZE}

    # Set an interrupted per-CPU operation aside: the handler's own would erase its record.
    lw      t0, {TASK_OPERATION}(tp)
    sw      t0, {FRAME_OPERATION}(sp)
    sw      zero, {TASK_OPERATION}(tp)
.endm

# The mirror image of OPEN_FRAME. Interrupts stay off from here on.
.macro CLOSE_FRAME
    lw      t0, {FRAME_OPERATION}(sp)
    sw      t0, {TASK_OPERATION}(tp)

    # A reservation left by the handler must not let an interrupted SC succeed. The word at sp
    # is the slot of x0, which nothing reads.
    .option push
    .option arch, +a
    sc.d    zero, zero, (sp)
    .option pop

    ld      t0, {FRAME_SSTATUS}(sp)
    csrw    sstatus, t0
    ld      t0, {FRAME_PC}(sp)
    csrw    sepc, t0
.endm

.endif
