OUTPUT_ARCH(riscv)
ENTRY(_start)

SECTIONS {
    . = 0x80200000;
    __image_start = .;

    .text : { KEEP(*(.text.start)) *(.text .text.*) }
    .rodata : { *(.rodata .rodata.* .srodata .srodata.*) }

    /* Function names, which vmm/build/guest.rs writes here after the link. */
    .names : {
        __names_start = .;
        BYTE(0)
        . = __names_start + 44K;
        __names_end = .;
    }

    /*
     * The template of each hart's block. Being page-aligned and short, it makes %lo(variable)
     * the variable's offset in the block, so that one instruction reaches it through gp.
     */
    .percpu : ALIGN(4K) {
        __percpu_start = .;
        *(.percpu)
        __percpu_end = .;
    }
    ASSERT(__percpu_end - __percpu_start <= 2K, "per-CPU data is out of a 12-bit offset's reach")

    .data : { *(.data .data.* .sdata .sdata.*) . = ALIGN(8); __data_end = .; }

    /* User programs are linked where they run, and stored here. */
    __user_text = ALIGN(4K);
    .user 0x40000000 : AT(__user_text) { *(.user) }
    __user_text_end = ALIGN(__user_text + SIZEOF(.user), 4K);

    .bss __user_text_end : AT(__user_text_end) {
        __bss_start = .;
        *(.bss .bss.* .sbss .sbss.*)
        . = ALIGN(8);
        __bss_end = .;
        /* What a restart goes back to: the device tree's address, and a copy of all variables. */
        __first_state = .;
        . += 8 + __data_end - __percpu_start;
    }
    __image_end = ALIGN(4K);

    /DISCARD/ : { *(.eh_frame .eh_frame_hdr) }
}

NOCROSSREFS_TO(.text .user)
NOCROSSREFS_TO(.rodata .user)
