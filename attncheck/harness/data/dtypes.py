"""The number formats. Values travel as float32 or float64 arrays that hold only what a format can."""

from typing import Any, NamedTuple

import numpy as np

Array = Any  # a numpy array; in the reference it may be a torch tensor on the backend's device


class Format(NamedTuple):
    bits: int  # of the significand
    min_exponent: int
    largest: float
    underflow: float  # float16 rounds to subnormals; CPUs and GPUs flush the wider formats

    @property
    def roundoff(self) -> float:
        return 2.0**-self.bits


FORMATS = {
    "float64": Format(53, -1022, 1.7976931348623157e308, 2.0**-400),
    "float32": Format(24, -126, 3.4028234663852886e38, 2.0**-126),
    "bfloat16": Format(8, -126, 3.3895313892515355e38, 2.0**-126),
    "float16": Format(11, -14, 65504.0, 2.0**-25),
    "float8_e4m3fn": Format(4, -6, 448.0, 2.0**-10),
}


def carrier(dtype: str) -> str:
    """The numpy dtype that holds values of a torch dtype."""
    return "float32" if dtype in FORMATS and dtype != "float64" else dtype


def rounded(values: Array, dtype: str) -> Array:
    """The nearest values that `dtype` can hold."""
    if dtype == "float16":
        return values.astype(np.float16).astype(np.float32)
    if dtype not in FORMATS or carrier(dtype) == dtype:
        return np.asarray(values, dtype)
    if dtype == "bfloat16":  # the upper half of a float32, rounded to even
        bits = np.asarray(values, np.float32).view(np.uint32)
        return ((bits + (bits >> 16 & 1) + np.uint32(0x7FFF)) & np.uint32(0xFFFF0000)).view(np.float32)
    fraction, exponent = np.frexp(np.asarray(values, np.float32))
    kept = FORMATS[dtype].bits - np.maximum(0, FORMATS[dtype].min_exponent + 1 - exponent)
    return np.ldexp(np.rint(np.ldexp(fraction, kept)), exponent - kept)
