"""Lists and arrays of any integer type, in the one form that the engine reads."""

import operator
from typing import Any

import numpy as np
import numpy.typing as npt


def as_int64(what: str, value: Any) -> npt.NDArray[np.int64]:
    """`value` as an aligned, contiguous array. `what` names it in errors."""
    array = np.asarray(value)
    if array.ndim != 1:
        raise ValueError(f"{what} must have one dimension, not shape {array.shape}")
    if array.size == 0:
        return np.empty(0, np.int64)
    if array.dtype.kind == "i" or (array.dtype.kind == "u" and array.max() < 2**63):
        return array.astype(np.int64)
    if array.dtype.kind not in "ufO":
        raise TypeError(f"{what} must be integers, not {array.dtype}")
    # numpy makes floats or objects of integers that share no type, so look at each as it was given.
    try:
        return np.array([operator.index(item) for item in value], np.int64)
    except OverflowError:
        raise ValueError(f"{what} has an entry that is out of range: it overflows int64") from None
    except TypeError:
        raise TypeError(f"{what} must be integers, not {array.dtype}") from None
