"""The machine: cores, devices, ranks, compiling, randomness, progress and optional libraries."""
