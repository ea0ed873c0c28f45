/* Gathers the __shared__ variables, which carry a tag in their names, so that each block can start with garbage. */
SECTIONS {
  .shared_memory : ALIGN(64) {
    HIDDEN(shared_memory_begin = .);
    *(.bss.*B10cudashared*)
    . = ALIGN(64);
    HIDDEN(shared_memory_end = .);
  }
} INSERT BEFORE .bss;
