"""Emulated kernels, all correct, that differ in their arithmetic. They share no code with the reference."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

F32 = np.float32
IO = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16, "float32": F32}
TINY = np.finfo(F32).tiny


def _hifloat8():
    """The codes in rising order of their values are: 7 subnormals, then the exponents from -15 to 15."""
    values = np.zeros(128, F32)
    values[1:8] = 2.0 ** np.arange(-22, -15)
    for exponent in range(-15, 16):
        size = abs(exponent).bit_length()
        first, fraction_bits = [(8, 3), (16, 3), (32, 3), (64, 2), (96, 1)][size]
        field = abs(exponent) - (1 << size - 1) + ((exponent < 0) << size - 1) if size else 0
        fractions = np.arange(1 << fraction_bits)
        values[first + (field << fraction_bits) + fractions] = 2.0**exponent * (1 + fractions / len(fractions))
    values[0x6F] = np.inf
    return np.concatenate([values, [np.nan], -values[1:]]).astype(F32)


HIFLOAT8 = _hifloat8()


def flushed(values):
    return np.where(np.abs(values) < TINY, F32(0), values)


# Ways to add up a sequence of float32 arrays.


def in_order(terms):
    total = F32(0)
    for term in terms:
        total = total + term
    return total


def flushing(terms):
    total = F32(0)
    for term in terms:
        total = flushed(total + flushed(term))
    return total


def compensated(terms):
    total = lost = F32(0)
    for term in terms:
        term = term - lost
        ahead = total + term
        total, lost = ahead, np.where(np.isfinite(ahead), (ahead - total) - term, F32(0))
    return total


def truncating(terms):
    """Every partial sum is cut to 24 bits, toward zero."""
    total = np.zeros(1)
    for term in terms:
        total = total + term
        total.view(np.uint64)[...] &= np.uint64(2**64 - 2**29)
    return total.astype(F32)


def in_float64(terms):
    return F32(sum(term.astype(float) for term in terms))


# Ways to cut range(K) into the terms of a sum.


def whole(length):
    return [slice(length)]


def singly(length):
    return [slice(index, index + 1) for index in range(length)]


def backwards(length):
    return singly(length)[::-1]


def even_then_odd(length):
    return singly(length)[::2] + singly(length)[1::2]


def blocks_of(size):
    return lambda length: [slice(start, start + size) for start in range(0, length, size)]


def split_in(parts):
    return lambda length: blocks_of(-(-length // parts))(length)


@dataclass(frozen=True)
class Kernel:
    add: object = in_order
    cut: object = whole
    softmax: str = "exp"  # exp, exp2, online or logsumexp
    mask: float = -np.inf
    ties_away: bool = False
    ring_stores_all: bool = False
    wide_gradients: bool = False
    rounds_after: tuple = ()  # of pool, norm, weight, rope and hadamard, which is a kernel's own choice
    own_tables: bool = False
    rounds: tuple = ()  # deliberate roundings: with any, the kernel is correct only under --allow

    @property
    def slow(self):
        return self.cut in (singly, backwards, even_then_odd)

    def load(self, values):
        values = HIFLOAT8[values] if np.asarray(values).dtype == np.uint8 else np.asarray(values).astype(F32)
        return flushed(values) if self.add is flushing else values

    def dot(self, left, right):
        if not left.size:
            return np.zeros((len(left), right.shape[1]), F32)
        left = np.asfortranarray(left)
        product = np.multiply if self.slow else np.matmul
        return self.add(product(left[:, part], right[part]) for part in self.cut(len(right)))

    def sum_rows(self, windows):
        order = backwards if self.cut is backwards else singly
        return self.add(windows[:, part] for part in order(windows.shape[1]))

    def cast(self, values, io):
        values = self.load(values)
        nearest = values.astype(io)
        if self.ties_away and io is not F32:
            beyond = (nearest.view(np.uint16) + 1).view(io)
            tie = (beyond.astype(float) + nearest.astype(float)) / 2 == values
            return np.where(tie, beyond, nearest)
        return nearest

    def maybe_round(self, what, values, io):
        return values.astype(io).astype(F32) if what in self.rounds else values

    def pool(self, kv, scores, io):
        if self.softmax == "online":
            top, total, pooled = F32(-3e38), F32(0), F32(0)
            for row in range(kv.shape[1]):
                higher = np.maximum(top, scores[:, [row]])
                shrink, weight = np.exp(top - higher), np.exp(scores[:, [row]] - higher)
                top, total, pooled = higher, total * shrink + weight, pooled * shrink + weight * kv[:, [row]]
            return np.exp(scores - top) / total, (pooled / total)[:, 0]
        if self.softmax == "logsumexp":
            top = scores.max(axis=1, keepdims=True)
            weights = np.exp(scores - (top + np.log(self.sum_rows(np.exp(scores - top)))))
        elif self.softmax == "exp2":
            scaled = scores * F32(np.log2(np.e))
            weights = self.load(np.exp2(scaled - scaled.max(axis=1, keepdims=True)))
            weights = weights * (F32(1) / self.sum_rows(weights))
        else:
            weights = self.load(np.exp(scores - scores.max(axis=1, keepdims=True)))
            weights = weights / self.sum_rows(weights)
        weights = self.maybe_round("softmax", self.load(weights), io)
        return weights, self.sum_rows(self.maybe_round("products", weights * kv, io))[:, 0]

    def after(self, step, values, io):
        return values.astype(io).astype(F32) if step in self.rounds_after else values

    def tables(self, rows, i):
        size = i["rope_head_dim"]
        if not self.own_tables:
            return (self.load(i[name]).reshape(-1, size)[rows] for name in ("rope_sin", "rope_cos"))
        # YaRN, from exp and log in float32. Its ramp is that of 64 columns.
        pair = np.arange(size // 2, dtype=F32)
        frequency, ramp = np.exp(pair * -np.log(F32(160000)) / F32(size // 2)), np.clip((pair - 15) / 10, 0, 1)
        angles = i["rope_positions"].reshape(-1, 1)[rows].astype(F32) * (frequency * (1 - ramp * F32(15 / 16)))
        angles = np.tile(angles, 2) if i["rotary_mode"] == 1 else angles.repeat(2, axis=1)
        return np.sin(angles), np.cos(angles)

    def rotate(self, pooled, rows, i, io):
        def step(values):
            return self.maybe_round("rope", values, io)

        y, size = self.after("pool", pooled, io).copy(), i["rope_head_dim"]
        if i["norm_weight"] is not None:
            mean = self.sum_rows((y * y)[:, :, None])[:, 0] / F32(y.shape[1])
            y = self.after("norm", y * (F32(1) / np.sqrt(mean + F32(i["norm_eps"]))), io)
            y = self.after("weight", y * self.load(i["norm_weight"]), io)
        if size:
            sin, cos = map(step, self.tables(rows, i))
            one, two = (
                (np.s_[:, : size // 2], np.s_[:, size // 2 :])
                if i["rotary_mode"] == 1
                else (np.s_[:, ::2], np.s_[:, 1::2])
            )
            tail = y[:, -size:]
            a, b = tail[one].copy(), tail[two].copy()
            tail[one], tail[two] = step(a * cos[one]) - step(b * sin[one]), step(a * sin[two]) + step(b * cos[two])
        return self.after("rope", y, io)

    def exit(self, rows, i, io):
        return {"cmp_kv": self.cast(rows, io)}

    @np.errstate(all="ignore")
    def __call__(self, **i):
        io, r, coff, cache, table = IO[i["dtype"]], i["cmp_ratio"], i["coff"], i["state_cache"], i["state_block_table"]
        source = i["x"] if "x" in i else np.concatenate([i["kv_proj"], i["score_proj"]], axis=-1)
        lead = source.shape[:-1]
        x = self.load(source).reshape(-1, source.shape[-1])
        weights = self.load(np.concatenate([i["wkv"], i["wgate"]])) if "x" in i else None
        projected = x.copy() if weights is None else self.dot(x, weights.T)
        if "x_descale" in i:
            projected = projected * i["x_descale"] * np.concatenate([i["wkv_descale"], i["wgate_descale"]])
        projected = self.maybe_round("projections", projected, io)
        width = projected.shape[1] // 2
        size = width // coff
        edges = i["cu_seqlens"] if len(lead) == 1 else np.arange(lead[0] + 1) * lead[1]
        batch = len(edges) - 1
        shape = (min(lead[0], lead[0] // r + batch),) if len(lead) == 1 else (batch, -(-lead[1] // r))

        # What a device never writes holds anything.
        cmp_kv = np.full((np.prod(shape), size), np.nan, F32)
        softmax, kv = np.full((2, len(cmp_kv), coff * r, size), np.nan, F32)
        d_rows, d_ape_terms = np.zeros_like(projected), []
        in_a_window = np.zeros(len(x), bool)
        before = None if cache is None else self.maybe_round("cache", cache.copy(), io)
        row = 0
        for b in range(batch):
            start = 0 if i["start_pos"] is None else int(i["start_pos"][b])
            end = start + int(edges[b + 1] - edges[b] if i["seqused"] is None else i["seqused"][b])
            new = projected[edges[b] : edges[b] + end - start]
            if i["ape"] is not None:
                new[:, width:] += self.load(i["ape"])[np.arange(start, end) % r]
            groups, row = end // r - start // r, row if len(lead) == 1 else b * shape[1]
            if groups:
                first = (start // r - coff + 1) * r
                old = [
                    before[table[b] if table.ndim == 1 else table[b, p // before.shape[1]], p % before.shape[1]]
                    if p >= 0
                    else np.repeat(F32([0, self.mask]), width)
                    for p in range(first, start)
                ]
                line = np.vstack([*old, new])
                at = np.arange(groups)[:, None, None] * r + (np.arange(r)[:, None] + r * np.arange(coff)).reshape(-1, 1)
                columns = np.tile(np.arange(coff) * size, r)[:, None] + np.arange(size)
                rows, row = slice(row, row + groups), row + groups
                kv[rows] = line[at, columns]
                softmax[rows], pooled = self.pool(kv[rows], line[at, width + columns], io)
                cmp_kv[rows] = self.rotate(pooled, rows, i, io) if "norm_weight" in i else pooled
                if i["d_cmp_kv"] is not None:
                    d_out = self.load(i["d_cmp_kv"]).reshape(-1, 1, size)[rows]
                    d_line, d_softmax = np.zeros_like(line), self.load(d_out * kv[rows])
                    d_line[at, columns] = d_out * softmax[rows]
                    d_line[at, width + columns] = softmax[rows] * (d_softmax - self.sum_rows(softmax[rows] * d_softmax))
                    d_line[: len(old)] = 0
                    d_rows[edges[b] : edges[b] + len(new)] = self.load(d_line[len(old) :])
                    d_ape_terms += list(d_line[: (groups + coff - 1) * r, width:].reshape(-1, r, width))
                    in_a_window[edges[b] : edges[b] + end // r * r - start] = True
            if cache is not None:
                needed_from = start if i.get("ring_policy") == "last" else end // r * r - (coff - 1) * r
                self.store(cache, table[b], self.maybe_round("cache", new, io), start, needed_from)

        results = self.exit(cmp_kv.reshape(*shape, size), i, io) | {"state_cache_out": cache}
        if i["grad_enabled"]:
            results |= {
                "softmax_score": softmax.reshape(*shape, coff * r, size),
                "kv": kv.reshape(*shape, coff * r, size),
            }
        if i["d_cmp_kv"] is None:
            return results
        results["d_ape"] = self.add([np.zeros((r, width), F32), *d_ape_terms])
        if not self.wide_gradients:
            d_rows = self.load(self.cast(d_rows, io))
        if weights is None:
            d_kv, d_score = np.split(d_rows.reshape(*lead, 2 * width), 2, axis=-1)
            return results | {"d_kv_proj": d_kv, "d_score_proj": d_score}
        d_wkv, d_wgate = np.split(self.cast(self.dot(d_rows[in_a_window].T, x[in_a_window]), io), 2)
        d_x = np.zeros(x.shape, io)
        d_x[in_a_window] = self.cast(self.dot(d_rows[in_a_window], weights), io)
        return results | {"d_x": d_x.reshape(source.shape), "d_wkv": d_wkv, "d_wgate": d_wgate}

    def store(self, cache, pages, new, start, needed_from):
        block = cache.shape[1]
        for position, values in enumerate(new, start):
            if pages.ndim == 0 and (self.ring_stores_all or position >= needed_from):
                cache[pages, position % block] = values
            elif pages.ndim == 1 and pages[position // block]:
                cache[pages[position // block], position % block] = values


KERNELS = {
    "blas": Kernel(),
    "float64_sums": Kernel(add=in_float64, cut=split_in(4), wide_gradients=True),
    "split_exp2": Kernel(cut=split_in(8), softmax="exp2", mask=-1e30, rounds_after=("norm",)),
    "ascend_a3": Kernel(cut=blocks_of(128), ties_away=True, ring_stores_all=True),
    "online": Kernel(softmax="online", wide_gradients=True, ring_stores_all=True),
    "tensor_core": Kernel(add=truncating, cut=blocks_of(16), softmax="exp2"),
    "flushing": Kernel(add=flushing, cut=split_in(4), softmax="exp2", mask=-3e38),
    "logsumexp": Kernel(softmax="logsumexp", rounds_after=("pool", "weight", "rope")),
    "sequential": Kernel(cut=singly),
    "reversed": Kernel(cut=backwards, ties_away=True, wide_gradients=True),
    "kahan": Kernel(add=compensated, cut=singly, wide_gradients=True),
    "truncating": Kernel(add=truncating, cut=singly, softmax="online", ring_stores_all=True),
    "truncating_lanes": Kernel(add=truncating, cut=even_then_odd, ties_away=True),
}
backend = KERNELS["blas"]
