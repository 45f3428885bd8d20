"""Adds up three blocks of rows, and prints the running sum after each."""

import torch
import triton
import triton.language as tl


@triton.jit
def row_sums(X, BLOCKS: tl.constexpr):
    at = tl.program_id(0) * 16 + tl.arange(0, 2)[:, None] * 8 + tl.arange(0, 8)[None, :]
    total = tl.zeros((2, 8), tl.float32)
    for block in range(BLOCKS):
        total += tl.load(X + block * 32 + at)
        tl.device_print("total", total)


row_sums[(2,)](torch.arange(96.0, device="cuda") / 4, 3)
