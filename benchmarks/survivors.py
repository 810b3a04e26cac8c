"""Why the mutants that pass are right. The reasons are model-labelled; `mutants.py` counts any other as missed."""

import re

CLAMPED, FLUSHED = "clamped to float16's range", "flushed below float16's range"
# Each pattern is searched for in "line of the source: change".
REASONS = {
    "NumPy takes any negative size for the one that is left open": [r"reshape\(-1.*: 1 -> 2"],
    "the array is all zeros there": [r"^(pooled|d_ape) = np.zeros"],
    "within the sizes that devices take, the narrower integer holds every value": [
        ": (phases|half|pair|one|two) in u?int",
        ": (size|columns|old_rows|page_rows|count|base|block|exponent|within) in int16",
        "rope_head_dim.*: count in u?int8|: block in uint8|: exponent in int8",
    ],
    "448 wraps to -64, which is the same column counted from the end": [": base in int8"],
    "RoPE's columns come in pairs, so there is never just one": ["^if count > 0:: 0 -> 1"],
    "a magnitude is never below 0": ["initial=0.: 0 -> -1"],
    "the softmax divides a common factor out": [": exps 1% too large"],
    "the value never leaves float16's range on that side": [
        f": (exps|total|weights|p|normalised|weight|cos|sin|signs|scaled|clipped) {CLAMPED}",
        f"^rows = normalised . weight: rows {CLAMPED}",
        f": (total|weight|signs|wanted) {FLUSHED}",
        f"np.clip.amax.*: wanted {CLAMPED}",
        f"^scales = wanted.*: scales {CLAMPED}",
        f"^scales = (wanted|np.maximum).*: scales {FLUSHED}",
    ],
    "exp gives 0 below -65504, clamped or not": [f": exponents {CLAMPED}"],
    "what is flushed is less than half a float32 ulp of the 1 beside it": [
        f": (old_scores|top|exponents|cos|sin) {FLUSHED}"
    ],
    "what is flushed is far below the smallest code": [f": (scaled|clipped) {FLUSHED}"],
    "16 bits hold the value exactly: a sign, a scale, or a norm weight, which a checkpoint has in bfloat16": [
        ": (signs|weight) through",
        "^scales = (wanted|np.ldexp).*: scales through",
    ],
    "447 and 449 both round to the scale 448": ["np.clip.amax.*: 448 -> 44[79]"],
    "a kernel may round to bfloat16 before it quantises, and these are the bytes of one that does": [
        "^(rows = mixed|blocks =|plain =).* through bfloat16",
        "np.clip.amax.*: wanted through float16",
    ],
    "a ring may also store earlier positions of the call, as long as the later ones win": [
        r"^stored = positions >= \(end // r \+ 1 - coff\)"
    ],
}


def why_it_is_right(mutant):
    text = f"{mutant.line}: {mutant.change}"
    return next(
        (reason for reason, patterns in REASONS.items() if any(re.search(each, text) for each in patterns)), None
    )
