"""From the names of states and objects to vectors, for heads and for feasibility alike."""
