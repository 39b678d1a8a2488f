"""Attention over a packed batch, with shapes that do not depend on the number of sequences.

`attention` holds the operator. It runs `padded` on a CPU, and on a GPU `launch`, which starts the
Triton `kernels`.
"""
