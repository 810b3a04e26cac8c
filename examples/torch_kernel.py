"""The Compressor in vectorised PyTorch, with gradients from autograd.

COMPRESSOR_DEVICE=cuda compressor-ref run examples/torch_kernel.py:backend
"""

import os

import numpy as np
import torch

DEVICE = os.environ.get("COMPRESSOR_DEVICE", "cpu")


def spread(counts):
    """For counts (2, 1): the owners (0, 0, 1), the offsets (0, 1, 0), and each owner's first index (0, 2)."""
    firsts, owners = counts.cumsum(0) - counts, torch.repeat_interleave(counts)
    return owners, torch.arange(len(owners), device=DEVICE) - firsts[owners], firsts


def compressor(x, wkv, wgate, cache, ape, r, coff, table, edges, used, start):
    """Returns cmp_kv, softmax_score and kv, and updates the cache in place."""
    packed, width, size, block = x.ndim == 2, len(wkv), len(wkv) // coff, cache.shape[1]
    if packed:
        shape = (min(len(x), len(x) // r + len(table)),)
    else:
        shape, edges = (len(x), -(-x.shape[1] // r)), torch.arange(len(x) + 1, device=DEVICE) * x.shape[1]
    used = edges.diff() if used is None else used
    start = torch.zeros_like(used) if start is None else start
    end, cache_rows = start + used, cache.view(-1, 2 * width)

    def slot(sequence, position):
        return (table[sequence] if table.ndim == 1 else table[sequence, position // block]) * block + position % block

    sequence, offset, first_new = spread(used)
    position = start[sequence] + offset
    new = x.flatten(0, -2)[edges[sequence] + offset].float() @ torch.cat([wkv, wgate]).float().T
    if ape is not None:
        new = new + torch.nn.functional.pad(ape, (width, 0))[position % r]

    # Each window row [groups, r, coff] is a new row, a cache row, or the masked row.
    owner, nth, _ = spread(end // r - start // r)
    b, half = owner[:, None, None], torch.arange(coff, device=DEVICE)
    wanted = (start[b] // r + nth[:, None, None] + half - coff + 1) * r + torch.arange(r, device=DEVICE)[:, None]
    source = torch.where(wanted >= start[b], first_new[b] + wanted - start[b], len(new) + slot(b, wanted.clamp(min=0)))
    masked = torch.tensor([[0.0] * width + [-torch.inf] * width], device=DEVICE)
    rows = torch.cat([new, cache_rows, masked]).view(-1, 2, coff, size)
    kv, scores = rows[torch.where(wanted < 0, -1, source), :, half].flatten(1, 2).unbind(2)
    softmax = scores.softmax(dim=1)

    slots = slot(sequence, position)
    stored = position >= (end // r - coff + 1)[sequence] * r if table.ndim == 1 else slots >= block
    cache_rows[slots[stored]] = new.detach()[stored]

    def padded(values):
        where = (torch.arange(len(owner), device=DEVICE),) if packed else (owner, nth)
        return values.new_zeros(*shape, *values.shape[1:]).index_put(where, values)

    return padded((softmax * kv).sum(dim=1).to(x.dtype)), padded(softmax), padded(kv)


def backend(dtype, cmp_ratio, coff, **inputs):
    def tensor(name, kind):
        array = inputs[name]  # through float32, since torch.tensor does not know NumPy's bfloat16
        if array is not None and kind.is_floating_point:
            array = array.astype(np.float32)
        return None if array is None else torch.tensor(array).to(DEVICE, kind)

    io = getattr(torch, dtype)
    x, wkv, wgate, d_cmp_kv = (tensor(name, io) for name in ("x", "wkv", "wgate", "d_cmp_kv"))
    cache, ape = tensor("state_cache", torch.float32), tensor("ape", torch.float32)
    batch = (tensor(name, torch.int64) for name in ("state_block_table", "cu_seqlens", "seqused", "start_pos"))
    if d_cmp_kv is None:
        return {"cmp_kv": compressor(x, wkv, wgate, cache, ape, cmp_ratio, coff, *batch)[0], "state_cache_out": cache}

    ape = cache.new_zeros(cmp_ratio, len(wkv)) if ape is None else ape
    leaves = [each.requires_grad_() for each in (x, wkv, wgate, ape)]
    cmp_kv, softmax, kv = compressor(x, wkv, wgate, cache, ape, cmp_ratio, coff, *batch)
    gradients = zip(("d_x", "d_wkv", "d_wgate", "d_ape"), torch.autograd.grad(cmp_kv, leaves, d_cmp_kv), strict=True)
    return {"cmp_kv": cmp_kv, "state_cache_out": cache, "softmax_score": softmax, "kv": kv, **dict(gradients)}
