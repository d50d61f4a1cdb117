# Every event enters here, with a6 = the hart's ID and a7 = the event's table of slots.
#
# It may have interrupted anything: user mode, the first instruction of trap_entry, the middle of
# context_switch or another event's entry. So it trusts no register, and finds its stack, its hart
# and the current task through the table alone. Only a6 and a7 are free, as the SBI keeps them.
FUNCTION sse_entry
    slli    a6, a6, 3
    add     a7, a7, a6
    ld      a7, (a7)                    # the slot, which lies at the top of its own stack
    sd      sp, 2 * 8 - {FRAME_SIZE}(a7)
    addi    sp, a7, -{FRAME_SIZE}
    FRAME_REGISTERS sd
    sd      gp, 3 * 8(sp)
    sd      tp, 4 * 8(sp)
    ld      gp, {SLOT_BLOCK}(a7)
    ld      tp, %lo({current})(gp)
    OPEN_FRAME

    # An interrupted trap_entry still needs these, and an exception in the handler would change them.
    csrr    s1, scause
    csrr    s2, stval
    csrrw   s3, sscratch, zero

    mv      a0, sp
    mv      a1, a7
    call    {dispatch}

    csrw    sscratch, s3
    csrw    stval, s2
    csrw    scause, s1

    # A handler never changes harts, so an interrupted per-CPU operation needs no repair here.
    # It may need one at the next interrupt, which is why CLOSE_FRAME puts its record back.
    CLOSE_FRAME
    FRAME_REGISTERS ld
    ld      gp, 3 * 8(sp)
    ld      tp, 4 * 8(sp)
    ld      sp, 2 * 8(sp)
    ld      a7, {extension}
    li      a6, {COMPLETE}
    ecall
    unimp                               # completion does not return
END sse_entry
