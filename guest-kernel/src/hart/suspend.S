# Suspends without retention. Returns the SBI's error, or zero after waking with paging off.
FUNCTION hart_suspend_deeply
    addi    sp, sp, -16 * 8
    CALLEE_REGISTERS sd
    sd      gp, 14 * 8(sp)
    sd      tp, 15 * 8(sp)
    li      a0, {NON_RETENTIVE}
    la      a1, 1f
    mv      a2, sp
    li      a6, {HART_SUSPEND}
    li      a7, {EID_HSM}
    ecall
    j       2f

.balign 4
1:  mv      sp, a1
    li      a0, 0
2:  CALLEE_REGISTERS ld
    ld      gp, 14 * 8(sp)
    ld      tp, 15 * 8(sp)
    addi    sp, sp, 16 * 8
    ret
END hart_suspend_deeply
