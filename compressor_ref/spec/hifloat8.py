"""HiFloat8, the dtype of QuantCompressor's x and weights. A code is a uint8, and `VALUES[code]` its value."""

import numpy as np


def _decode(code: int) -> float:
    sign, rest = -1.0 if code & 0x80 else 1.0, code & 0x7F
    if rest == 0:
        return np.nan if code else 0.0
    if rest == 0x6F:
        return sign * np.inf
    if rest < 8:
        return sign * 2.0 ** (rest - 23)
    # The leading bits say how the others are shared between the exponent and the fraction.
    shares = {96: (4, 1), 64: (3, 2), 32: (2, 3), 16: (1, 3), 8: (0, 3)}
    exponent_bits, fraction_bits = next(share for first, share in shares.items() if rest >= first)
    field, fraction = divmod(rest % 2 ** (exponent_bits + fraction_bits), 2**fraction_bits)
    exponent = 0
    if exponent_bits:  # a sign, then a magnitude whose leading 1 is implied
        leading = 2 ** (exponent_bits - 1)
        exponent = (-1 if field >= leading else 1) * (leading + field % leading)
    return sign * 2.0**exponent * (1 + fraction / 2**fraction_bits)


NAN = 0x80  # the code that would be −0
VALUES = np.array([_decode(code) for code in range(256)], np.float32)
