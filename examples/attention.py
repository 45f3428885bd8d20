"""Causal attention with a decay, as in linear attention. With the argument `bug`, it masks by multiplying."""

import sys

import numpy as np
import torch
import triton
import triton.language as tl


@triton.jit
def attention(Q, K, V, G, OUT, N: tl.constexpr, BUG: tl.constexpr):
    rows = tl.arange(0, N)
    tile = tl.program_id(0) * N * N + rows[:, None] * N + rows[None, :]
    g = tl.load(G + rows)
    decay = tl.exp(g[:, None] - g[None, :])
    scores = tl.dot(tl.load(Q + tile), tl.trans(tl.load(K + tile))) * decay
    causal = rows[:, None] >= rows[None, :]
    scores = scores * causal if BUG else tl.where(causal, scores, 0.0)
    out = tl.dot(scores.to(tl.float16), tl.load(V + tile))
    tl.store(OUT + tile, out)


q, k, v = torch.from_numpy(np.random.default_rng(0).integers(-3, 4, (3, 2, 16, 16))).half().cuda()
g, out = -7.0 * torch.arange(16).cuda(), torch.empty(2, 16, 16).cuda()
attention[(2,)](q, k, v, g, out, 16, BUG="bug" in sys.argv)
scores = (q.float() @ k.float().mT * (g[:, None] - g).exp()).tril()
np.save("attention.npy", (scores @ v.float()).cpu().numpy())
