"""Parallel strategies, which compute and apply gradients, and the processes that run them.

`forward_backward` holds the ordinary pass, and `strategy` the interface that an update calls. A run
in one process uses the data parallel strategy with a group of one, and on a CPU may share its
micro-batches among threads, in `threaded`.
"""
