"""Convolutions and pooling, written in forms that XLA runs sooner than its own.

All differentiate in every mode, in the input and in the kernel. Their barriers stop XLA from fusing one step
into the next, which would compute it again for every reader.
"""
