"""The fast paths of a CPU, and the cores and memory that they may use."""
