"""A correct kernel for `mutants.py` to damage. It shares no code with the reference, and names every intermediate."""

import ml_dtypes
import numpy as np

F32, BF16 = np.float32, ml_dtypes.bfloat16
FP8, FP4 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn


def forward(i):
    r, coff, cache, table = i["cmp_ratio"], i["coff"], i["state_cache"], i["state_block_table"]
    x = i["x"].astype(F32).reshape(-1, i["x"].shape[-1])
    wkv = i["wkv"].astype(F32)
    wgate = i["wgate"].astype(F32)
    width, block = len(wkv), cache.shape[1]
    size = width // coff
    kv_proj = x @ wkv.T
    score_proj = x @ wgate.T
    if i["cu_seqlens"] is None:
        shape = (len(table), (i["x"].shape[1] + r - 1) // r)
    else:
        shape = (min(len(x), len(x) // r + len(table)),)
    pooled = np.zeros((np.prod(shape), size), F32)
    softmax, windows = np.zeros((2, len(pooled), coff * r, size), F32)
    plans, next_row = [], 0
    for index in range(len(table)):
        b = index
        if i["cu_seqlens"] is None:
            first = b * i["x"].shape[1]
            length = i["x"].shape[1]
            first_row = b * shape[1]
        else:
            first = int(i["cu_seqlens"][b])
            length = int(i["cu_seqlens"][b + 1]) - first
            first_row = next_row
        used = length if i["seqused"] is None else int(i["seqused"][b])
        start = 0 if i["start_pos"] is None else int(i["start_pos"][b])
        end = start + used
        offsets = np.arange(used)
        positions = start + offsets
        tokens = first + offsets
        new_kv = kv_proj[tokens]
        new_scores = score_proj[tokens]
        if i["ape"] is not None:
            phases = positions % r
            bias = i["ape"][phases]
            new_scores = new_scores + bias

        groups = np.arange(start // r, end // r)
        rows = first_row + np.arange(len(groups))
        next_row = first_row + len(groups)
        half = np.arange(coff * r) % coff
        wanted = (groups[:, None] + half + 1 - coff) * r + np.arange(coff * r) // coff
        columns = np.broadcast_to(half[:, None] * size + np.arange(size), (*wanted.shape, size))
        is_new, is_old = wanted >= start, (wanted >= 0) & (wanted < start)
        kv, scores = np.zeros(columns.shape, F32), np.full(columns.shape, -np.inf, F32)
        kv[is_new] = new_kv[(wanted - start)[is_new, None], columns[is_new]]
        scores[is_new] = new_scores[(wanted - start)[is_new, None], columns[is_new]]
        old = wanted[is_old]
        old_pages = table[b, old // block] if i["cache_mode"] == 1 else np.full(len(old), table[b])
        old_rows = old % block
        old_kv = cache[old_pages[:, None], old_rows[:, None], columns[is_old]]
        old_scores = cache[old_pages[:, None], old_rows[:, None], width + columns[is_old]]
        kv[is_old], scores[is_old] = old_kv, old_scores

        top = scores.max(axis=1, keepdims=True)
        exponents = scores - top
        exps = np.exp(exponents)
        total = exps.sum(axis=1, keepdims=True)
        weights = exps / total
        products = weights * kv
        average = products.sum(axis=1)
        pooled[rows], softmax[rows], windows[rows] = average, weights, kv
        plans.append((rows, first + wanted - start, columns, is_new))

        pages = table[b, positions // block] if i["cache_mode"] == 1 else np.full(used, table[b])
        page_rows = positions % block
        if i["cache_mode"] == 1:
            stored = pages != 0
        elif i["ring_policy"] == "last":
            stored = positions >= end - block
        else:
            stored = positions >= (end // r + 1 - coff) * r
        state = np.hstack([new_kv, new_scores])
        cache[pages[stored], page_rows[stored]] = state[stored]
    return shape, pooled, softmax, windows, plans


def backward(i, io, softmax, windows, plans):
    x = i["x"].astype(F32).reshape(-1, i["x"].shape[-1])
    wkv = i["wkv"].astype(F32)
    wgate = i["wgate"].astype(F32)
    d_out = i["d_cmp_kv"].astype(F32).reshape(len(softmax), 1, softmax.shape[2])
    d_kv_proj, d_score_proj = np.zeros((2, len(x), len(wkv)), F32)
    d_ape = np.zeros((i["cmp_ratio"], len(wkv)), F32)
    for own_rows, own_tokens, columns, is_new in plans:
        rows = own_rows
        tokens = own_tokens[is_new, None]
        p = softmax[rows]
        kv = windows[rows]
        d_kv = d_out[rows] * p
        d_p = d_out[rows] * kv
        inner = (d_p * p).sum(axis=1, keepdims=True)
        centred = d_p - inner
        d_scores = p * centred
        d_kv_proj[tokens, columns[is_new]] = d_kv[is_new]
        d_score_proj[tokens, columns[is_new]] = d_scores[is_new]
        share = (d_scores * is_new[:, :, None]).sum(axis=0)
        d_ape += share.reshape(d_ape.shape)
    d_kv_rounded = d_kv_proj.astype(io).astype(F32)
    d_score_rounded = d_score_proj.astype(io).astype(F32)
    from_kv = d_kv_rounded @ wkv
    from_scores = d_score_rounded @ wgate
    d_x = from_kv + from_scores
    d_wkv = d_kv_rounded.T @ x
    d_wgate = d_score_rounded.T @ x
    d_bias = d_ape
    return {
        "d_x": d_x.astype(io).reshape(i["x"].shape),
        "d_wkv": d_wkv.astype(io),
        "d_wgate": d_wgate.astype(io),
        "d_ape": d_bias,
    }


def norm_and_rope(i, rows):
    if i["norm_weight"] is not None:
        squares = rows * rows
        mean = squares.mean(axis=1, keepdims=True)
        shifted = mean + F32(i["norm_eps"])
        factor = 1 / np.sqrt(shifted)
        normalised = rows * factor
        weight = i["norm_weight"]
        rows = normalised * weight
    count = i["rope_head_dim"]
    if count > 0:
        cos = i["rope_cos"].reshape(-1, count)
        sin = i["rope_sin"].reshape(-1, count)
        pair = np.arange(count // 2)
        one = pair if i["rotary_mode"] == 1 else 2 * pair
        two = one + count // 2 if i["rotary_mode"] == 1 else one + 1
        base = rows.shape[1] - count
        a, b, rows = rows[:, base + one], rows[:, base + two], rows.copy()
        a_cos = a * cos[:, one]
        b_sin = b * sin[:, one]
        a_sin = a * sin[:, two]
        b_cos = b * cos[:, two]
        first = a_cos - b_sin
        second = a_sin + b_cos
        rows[:, base + one], rows[:, base + two] = first, second
    return rows


def quantize(i, rows):
    name, size = i["kv_format"], rows.shape[1]
    if i["hadamard"]:
        signs = np.array(
            [[1 - 2 * ((row & column).bit_count() % 2) for column in range(size)] for row in range(size)], F32
        )
        mixed = rows @ signs
        rows = mixed / np.sqrt(F32(size))
    count = {"fp8_584": 448, "bf16": 0}.get(name, size)
    block = {"fp8_584": 64, "nvfp4_288": 16, "fp8_132": 128, "fp8_132_linear": 128}.get(name, 32)
    largest, element = (6, FP4) if "fp4" in name else (448, FP8)
    blocks = rows[:, :count].reshape(len(rows), count // block, block)
    amax = np.abs(blocks).max(axis=2, initial=0)
    if name == "nvfp4_288":
        wanted = np.clip(amax / largest, 2.0**-9, 448)
        scales = wanted.astype(FP8).astype(F32)
        scale_bytes = scales.astype(FP8).view(np.uint8)
    elif name == "fp8_132_linear":
        scales = np.maximum(amax, F32(1e-4)) / largest
        scale_bytes = scales.view(np.uint8)
    else:
        if name == "mxfp4_68_floor":
            exponent = np.floor(np.log2(np.maximum(amax.astype(float), 2.0**-125))).astype(int) - 2
        else:
            wanted = np.maximum(amax, F32(1e-4)) / largest
            exponent = np.ceil(np.log2(wanted.astype(float))).astype(int)
        scales = np.ldexp(F32(1), exponent)
        scale_bytes = scales.view(np.uint8) if name == "fp8_132" else (exponent + 127).astype(np.uint8)
    scaled = blocks / scales[:, :, None]
    clipped = np.clip(scaled, -largest, largest)
    codes = clipped.astype(element).view(np.uint8).reshape(len(rows), count)
    if element is FP4:
        codes = codes[:, 0::2] + 16 * codes[:, 1::2]
    plain = rows[:, count:]
    data = np.hstack([codes, plain.astype(BF16).view(np.uint8)])

    cache, per_page = i["kv_cache"], i["kv_page_rows"]
    d, n = data.shape[1], 8 if name == "fp8_584" else scale_bytes.shape[1]
    for row, given in enumerate(i["kv_slots"].ravel().tolist()):
        slot = given
        if slot >= 0:
            page = slot // per_page * cache.shape[1]
            within = slot % per_page
            data_at = page + (within * d if i["kv_layout"] == "split" else within * (d + n))
            scales_at = page + per_page * d + within * n if i["kv_layout"] == "split" else data_at + d
            cache.reshape(-1)[data_at : data_at + d] = data[row]
            cache.reshape(-1)[scales_at : scales_at + scale_bytes.shape[1]] = scale_bytes[row]
    return cache


@np.errstate(all="ignore")
def backend(**i):
    io = BF16 if i["dtype"] == "bfloat16" else np.float16
    if "kv_proj" in i:  # as x, with weights that pick its halves
        eye = np.eye(2 * i["kv_proj"].shape[-1], dtype=F32)
        i |= {
            "x": np.concatenate([i["kv_proj"], i["score_proj"]], axis=-1),
            "wkv": eye[: len(eye) // 2],
            "wgate": eye[len(eye) // 2 :],
        }
    shape, rows, softmax, windows, plans = forward(i)
    results = {"state_cache_out": i["state_cache"]}
    if i["d_cmp_kv"] is not None:
        results |= backward(i, io, softmax, windows, plans)
        results |= {
            "softmax_score": softmax.reshape(*shape, *softmax.shape[1:]),
            "kv": windows.reshape(*shape, *softmax.shape[1:]),
        }
    if "norm_eps" in i:
        rows = norm_and_rope(i, rows)
    if "kv_format" in i:
        return results | {"kv_cache_out": quantize(i, np.nan_to_num(rows))}
    return results | {"cmp_kv": rows.astype(io).reshape(*shape, rows.shape[1])}
