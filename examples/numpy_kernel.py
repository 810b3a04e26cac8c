"""A forward kernel in plain NumPy, standing in for yours.

python examples/numpy_kernel.py goldens/th_c4a_bf16.npz out.npz
compressor-ref run examples/numpy_kernel.py:backend
"""

import sys

import numpy as np


def backend(x, wkv, wgate, state_cache, state_block_table, cmp_ratio, coff, cache_mode, **optional):
    ape, edges, seqused, start_pos = map(optional.get, ("ape", "cu_seqlens", "seqused", "start_pos"))
    r, width, size, block = int(cmp_ratio), len(wkv), len(wkv) // coff, state_cache.shape[1]
    if packed := x.ndim == 2:
        shape = (min(len(x), len(x) // r + len(edges) - 1), size)
    else:
        shape, edges = (len(x), -(-x.shape[1] // r), size), np.arange(len(x) + 1) * x.shape[1]
    projected = x.reshape(-1, x.shape[-1]).astype(np.float32) @ np.vstack([wkv, wgate]).astype(np.float32).T
    cmp_kv, row = np.zeros((np.prod(shape[:-1]), size), np.float32), 0

    for b, pages in enumerate(state_block_table):
        start = 0 if start_pos is None else start_pos[b]
        end = start + (edges[b + 1] - edges[b] if seqused is None else seqused[b])
        page = (lambda p, pages=pages: pages[p // block]) if cache_mode == 1 else (lambda p, ring=pages: ring)
        new = projected[edges[b] : edges[b] + end - start]
        if ape is not None:
            new[:, width:] += ape[np.arange(start, end) % r]

        row = row if packed else b * shape[1]
        for group in range(start // r, end // r):
            window = []
            for p in range(max(0, (group + 1 - coff) * r), (group + 1) * r):
                both = new[p - start] if p >= start else state_cache[page(p), p % block]
                window.append(
                    both.reshape(2, coff, size)[:, p // r - group - 1]
                )  # the last half is the current group's
            kv, scores = np.swapaxes(window, 0, 1)
            weights = np.exp(scores - scores.max(axis=0))
            cmp_kv[row], row = (weights * kv).sum(axis=0) / weights.sum(axis=0), row + 1

        for p in range(start, end):
            if cache_mode == 2 or page(p) != 0:
                state_cache[page(p), p % block] = new[p - start]
    return {"cmp_kv": cmp_kv.reshape(shape), "state_cache_out": state_cache}


if __name__ == "__main__":
    golden, out = sys.argv[1:]
    np.savez(out, **backend(**np.load(golden)))
