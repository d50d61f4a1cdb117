ENTRY(_start)

SECTIONS {
    . = 0x80200000;
    .text : { KEEP(*(.text.start)) *(.text .text.*) }
    .rodata : { *(.rodata .rodata.* .srodata .srodata.*) }
    /* An emulator slows down on stores to a page that also holds code. */
    .data : ALIGN(4096) { *(.data .data.* .sdata .sdata.*) }
    .bss : ALIGN(4096) {
        bss_start = .;
        *(.bss .bss.* .sbss .sbss.*)
        . = ALIGN(8);
        bss_end = .;
    }
    .stacks (NOLOAD) : { *(.stacks) }
    /DISCARD/ : { *(.eh_frame) }
}
