"""Converts the 8-bit and 4-bit floats by way of float16, so that no GPU needs their instructions.

Both have a sign, an exponent and a mantissa, in float16's order. Moved into its fields, a code is
a float16 that differs from the code's value only by a power of two, even if it is subnormal.
"""

import triton
import triton.language as tl

E4M3_MAX = tl.constexpr(448.0)
E4M3_MIN_NORMAL = tl.constexpr(2.0**-6)
E4M3_NAN = tl.constexpr(0x7F)
E4M3_OVER_HALF = tl.constexpr(2.0**8)
E2M1_OVER_HALF = tl.constexpr(2.0**14)
FLOAT32_EXPONENT = tl.constexpr(0x7F800000)
DROPPED_MANTISSA = tl.constexpr(2.0**20)
"""float32 has 20 bits of mantissa more than e4m3."""


@triton.jit
def _as_half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def decode_e4m3(codes: tl.tensor) -> tl.tensor:
    """Takes bytes, which must not stand for NaN, and returns float32."""
    bits = codes.to(tl.uint16)
    return _as_half((bits & 0x80) << 8 | (bits & 0x7F) << 7) * E4M3_OVER_HALF


@triton.jit
def decode_e2m1(codes: tl.tensor) -> tl.tensor:
    bits = codes.to(tl.uint16)
    return _as_half((bits & 8) << 12 | (bits & 7) << 9) * E2M1_OVER_HALF


@triton.jit
def encode_e4m3(x: tl.tensor) -> tl.tensor:
    """Rounds float32 to the nearest code, with ties to even as in torch, and saturates."""
    magnitude = tl.minimum(tl.abs(x), E4M3_MAX)
    exponent = tl.maximum(magnitude, E4M3_MIN_NORMAL).to(tl.int32, bitcast=True) & FLOAT32_EXPONENT
    # A sum with this large number has no room for the bits that e4m3 lacks.
    large = exponent.to(tl.float32, bitcast=True) * DROPPED_MANTISSA
    rounded = (magnitude + large) - large
    half = (rounded * (1 / E4M3_OVER_HALF)).to(tl.float16).to(tl.int16, bitcast=True)
    codes = tl.where(x == x, half.to(tl.int32) >> 7, E4M3_NAN)
    return (codes | (x.to(tl.int32, bitcast=True) >> 24) & 0x80).to(tl.uint8)
