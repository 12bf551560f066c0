"""Keys as values: patterns, selections, slots, quoting and shapes. No I/O."""
