"""The machine: threads, devices, ranks, compiling, randomness, progress and optional libraries."""
