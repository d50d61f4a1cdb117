# The boot hart starts here, with a0 = its ID and a1 = the device tree.
.pushsection .text.start, "ax"
FUNCTION _start
    call    keep_first_state
    la      t0, __bss_start
    la      t1, __bss_end
1:  sd      zero, (t0)
    addi    t0, t0, 8
    bltu    t0, t1, 1b

    # Until there are blocks and tasks, the template and some zeroed memory stand in for them.
    la      gp, __percpu_start
    la      tp, .Lboot_task
    la      sp, .Lboot_stack_top
    li      s0, 0
    call    {boot}
    mv      a1, a0
    j       hart_start
END _start

# Every hart starts here, also after being offline, with a1 = its idle task.
FUNCTION hart_start
    mv      tp, a1
    ld      sp, {TASK_STACK_TOP}(tp)
    ld      t0, {TASK_OFFSET}(tp)
    la      gp, __percpu_start
    add     gp, gp, t0
    li      s0, 0
    call    {hart_main}
END hart_start
.popsection

.pushsection .bss.boot, "aw", @nobits
.balign 16
.Lboot_task:
    .skip   12 * 1024
.Lboot_stack_top:
.popsection
