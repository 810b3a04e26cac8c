"""The operator a token and a column at a time, in Python floats. It shares no code with the reference."""

import math

import numpy as np


def naive(x, wkv, wgate, state_cache, ape, cmp_ratio, coff, cache_mode, state_block_table, cu_seqlens, seqused,
          start_pos, d_cmp_kv):  # fmt: skip
    r, width, hidden = cmp_ratio, len(wkv), x.shape[-1]
    size, block, batch = width // coff, state_cache.shape[1], len(state_block_table)
    weights = {"kv": wkv.astype(float), "score": wgate.astype(float)}
    rows = (batch, math.ceil(x.shape[1] / r)) if x.ndim == 3 else (min(len(x), len(x) // r + batch),)
    out = {
        "cmp_kv": np.zeros((*rows, size)),
        "state_cache_out": state_cache.astype(float),
        "softmax_score": np.zeros((*rows, coff * r, size)),
        "kv": np.zeros((*rows, coff * r, size)),
        "valid_rows": np.zeros(rows, bool),
        "d_x": np.zeros(x.shape),
        "d_wkv": np.zeros((width, hidden)),
        "d_wgate": np.zeros((width, hidden)),
        "d_ape": np.zeros((r, width)),
    }

    def token(b, offset):
        return (b, offset) if x.ndim == 3 else cu_seqlens[b] + offset

    def page(b, position):
        return state_block_table[b] if cache_mode == 2 else state_block_table[b][position // block]

    def value(kind, b, start, position, column):
        if position < 0:
            return 0.0 if kind == "kv" else -math.inf
        if position < start:
            return float(state_cache[page(b, position), position % block, column + width * (kind == "score")])
        total = sum(float(a) * w for a, w in zip(x[token(b, position - start)], weights[kind][column], strict=True))
        return total + (float(ape[position % r, column]) if kind == "score" and ape is not None else 0.0)

    packed_row = 0
    for b in range(batch):
        length = x.shape[1] if x.ndim == 3 else cu_seqlens[b + 1] - cu_seqlens[b]
        start = 0 if start_pos is None else int(start_pos[b])
        end = start + int(length if seqused is None else seqused[b])
        own_row = 0
        for position in range(start, end):
            wanted = position >= end - end % r - (coff - 1) * r if cache_mode == 2 else page(b, position) != 0
            if wanted:
                stored = [value(kind, b, start, position, c) for kind in ("kv", "score") for c in range(width)]
                out["state_cache_out"][page(b, position), position % block] = stored
            if (position + 1) % r:
                continue
            row = (b, own_row) if x.ndim == 3 else (packed_row,)
            own_row, packed_row = own_row + 1, packed_row + 1
            out["valid_rows"][row] = True
            for d in range(size):
                window = []
                for p in range(position + 1 - r, position + 1):
                    window += [(p, d)] if coff == 1 else [(p - r, d), (p, size + d)]
                kv = [value("kv", b, start, p, c) for p, c in window]
                scores = [value("score", b, start, p, c) for p, c in window]
                exps = [math.exp(score - max(scores)) for score in scores]
                softmax = [each / sum(exps) for each in exps]
                pooled = sum(weight * each for weight, each in zip(softmax, kv, strict=True))
                out["cmp_kv"][row][d], out["softmax_score"][row][:, d], out["kv"][row][:, d] = pooled, softmax, kv
                for (p, c), weight, each in zip(window, softmax, kv, strict=True):
                    if p >= start:
                        d_kv = float(d_cmp_kv[row][d]) * weight
                        d_score, at = d_kv * (each - pooled), token(b, p - start)
                        out["d_x"][at] += d_kv * weights["kv"][c] + d_score * weights["score"][c]
                        out["d_wkv"][c] += d_kv * x[at].astype(float)
                        out["d_wgate"][c] += d_score * x[at].astype(float)
                        out["d_ape"][p % r, c] += d_score
    return out
