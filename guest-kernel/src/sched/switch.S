# Leaves task a0 for task a2. The other side finds a0 and a1 unchanged, and so learns who left and why.
FUNCTION context_switch
    addi    sp, sp, -14 * 8
    CALLEE_REGISTERS sd
    sd      sp, {TASK_SP}(a0)

    # The offset is handed on before the task becomes current: an SSE handler, which may arrive
    # between any two of these, does its per-CPU operations as the current task.
    ld      t0, {TASK_OFFSET}(a0)
    sd      t0, {TASK_OFFSET}(a2)
    sd      a2, %lo({current})(gp)
    mv      tp, a2

    ld      sp, {TASK_SP}(a2)
    CALLEE_REGISTERS ld
    addi    sp, sp, 14 * 8
    ret
END context_switch
