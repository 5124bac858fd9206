"""Splits a Transformer into a part for each rank, as Megatron-LM does. No device is involved.

A rank has some of each attention's heads, and some of each MLP's inner values. The last product of
either then gives only a partial sum, and an all-reduce adds those of all ranks.
"""
