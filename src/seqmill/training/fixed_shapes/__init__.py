"""Updates of fixed shapes: the capacity of their micro-batches, and their work on the device."""
