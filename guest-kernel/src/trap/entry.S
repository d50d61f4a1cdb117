# Interrupts and exceptions. sscratch holds the hart's block in user mode, and zero in the kernel.
FUNCTION trap_entry
    csrrw   gp, sscratch, gp
    bnez    gp, .Lfrom_user

    # This path uses nothing but the stack, so an SSE handler may trap while the code that it
    # interrupted is itself half-way in.
    csrrw   gp, sscratch, zero
    sd      sp, 2 * 8 - {FRAME_SIZE}(sp)
    addi    sp, sp, -{FRAME_SIZE}
    FRAME_REGISTERS sd
    j       .Lhandle

.Lfrom_user:
    sd      sp, %lo({user_sp})(gp)
    ld      sp, %lo({current})(gp)
    ld      sp, {TASK_STACK_TOP}(sp)
    addi    sp, sp, -{FRAME_SIZE}
    FRAME_REGISTERS sd
    ld      t0, %lo({user_sp})(gp)
    sd      t0, 2 * 8(sp)
    csrrw   t0, sscratch, zero
    sd      t0, 3 * 8(sp)
    sd      tp, 4 * 8(sp)
    ld      tp, %lo({current})(gp)

.Lhandle:
    OPEN_FRAME
    mv      a0, sp
    call    {handle}
END trap_entry

# Resumes the frame at sp, perhaps on another hart than the one that filled it.
FUNCTION trap_return
    CLOSE_FRAME
    ld      t0, {FRAME_SSTATUS}(sp)
    andi    t0, t0, {SSTATUS_SPP}
    # Kernel code keeps the gp of the hart that it finds itself on.
    bnez    t0, 1f
    csrw    sscratch, gp
    ld      gp, 3 * 8(sp)
    ld      tp, 4 * 8(sp)
1:  FRAME_REGISTERS ld
    ld      sp, 2 * 8(sp)
    sret
END trap_return
