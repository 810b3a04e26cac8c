"""The Compressor in vectorised PyTorch, with gradients from autograd.

COMPRESSOR_DEVICE=cuda compressor-ref run examples/torch_kernel.py:backend
"""

import os

import torch

import compressor_ref.torch

DEVICE = os.environ.get("COMPRESSOR_DEVICE", "cpu")


def spread(counts):
    """For counts (2, 1): the owners (0, 0, 1), the offsets (0, 1, 0), and each owner's first index (0, 2)."""
    firsts, owners = counts.cumsum(0) - counts, torch.repeat_interleave(counts)
    return owners, torch.arange(len(owners), device=DEVICE) - firsts[owners], firsts


def compressor(x, wkv, wgate, cache, ape, r, coff, table, edges, used, start, ring_policy):
    """Returns cmp_kv, softmax_score and kv, and updates the cache in place."""
    packed, width, size, block = x.ndim == 2, len(wkv), len(wkv) // coff, cache.shape[1]
    if packed:
        shape = (min(len(x), len(x) // r + len(table)),)
    else:
        shape, edges = (len(x), -(-x.shape[1] // r)), torch.arange(len(x) + 1, device=DEVICE) * x.shape[1]
    used = edges.diff() if used is None else used
    start = torch.zeros_like(used) if start is None else start
    end = start + used

    def slot(sequence, position):
        return (table[sequence] if table.ndim == 1 else table[sequence, position // block]), position % block

    sequence, offset, first_new = spread(used)
    position = start[sequence] + offset
    new = x.flatten(0, -2)[edges[sequence] + offset].float() @ torch.cat([wkv, wgate]).float().T
    if ape is not None:
        new = new + torch.nn.functional.pad(ape, (width, 0))[position % r]

    # Each window row [groups, r, coff] is a new row, a row of the cache, or masked.
    owner, nth, _ = spread(end // r - start // r)
    b, half = owner[:, None, None], torch.arange(coff, device=DEVICE)
    wanted = (start[b] // r + nth[:, None, None] + half - coff + 1) * r + torch.arange(r, device=DEVICE)[:, None]
    is_history = (wanted >= 0) & (wanted < start[b])
    history = cache[slot(b.expand_as(wanted)[is_history], wanted[is_history])]
    source = torch.where(wanted < 0, -1, first_new[b] + wanted - start[b])
    source[is_history] = len(new) + torch.arange(len(history), device=DEVICE)
    masked = torch.tensor([[0.0] * width + [-torch.inf] * width], device=DEVICE)
    rows = torch.cat([new, history, masked]).view(-1, 2, coff, size)
    kv, scores = rows[source, :, half].flatten(1, 2).unbind(2)
    softmax = scores.softmax(dim=1)

    page, row = slot(sequence, position)
    first_in_ring = end - block if ring_policy == "last" else (end // r - coff + 1) * r
    stored = position >= first_in_ring[sequence] if table.ndim == 1 else page != 0
    cache[page[stored], row[stored]] = new.detach()[stored]

    def padded(values):
        where = (torch.arange(len(owner), device=DEVICE),) if packed else (owner, nth)
        return values.new_zeros(*shape, *values.shape[1:]).index_put(where, values)

    return padded((softmax * kv).sum(dim=1).to(x.dtype)), padded(softmax), padded(kv)


@compressor_ref.torch.backend(device=DEVICE)
def backend(x, wkv, wgate, state_cache, ape, d_cmp_kv, cmp_ratio, coff, ring_policy, **rest):
    """The cache is updated in place, so it need not be returned."""
    indices = (rest[name] for name in ("state_block_table", "cu_seqlens", "seqused", "start_pos"))
    batch = [None if each is None else each.long() for each in indices]
    leaves = {"d_x": x, "d_wkv": wkv, "d_wgate": wgate, "d_ape": ape}
    leaves = {name: each.requires_grad_() for name, each in leaves.items() if each is not None and d_cmp_kv is not None}
    cmp_kv, softmax, kv = compressor(x, wkv, wgate, state_cache, ape, cmp_ratio, coff, *batch, ring_policy)
    if d_cmp_kv is None:
        return {"cmp_kv": cmp_kv}
    gradients = zip(leaves, torch.autograd.grad(cmp_kv, list(leaves.values()), d_cmp_kv), strict=True)
    return {"cmp_kv": cmp_kv, "softmax_score": softmax, "kv": kv, **dict(gradients)}
