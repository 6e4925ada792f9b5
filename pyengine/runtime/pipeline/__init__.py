"""A model split by layers over the ranks of an MPI job.

A step goes round a ring. Rank 0 schedules it, rank 1 has the first layers, and rank 0 has the last
ones and the head, so logits never cross the network.
"""
