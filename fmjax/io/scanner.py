"""The byte scanner for libsvm, libFM and libffm text. Arrays come as bare pointers."""

from typing import Any

import numba
import numpy as np

TAB, NEWLINE, RETURN, SPACE, HASH, PLUS, COMMA, MINUS, DOT, ZERO, COLON = b"\t\n\r #+,-.0:"
E, Q, Q_I, Q_D = b"eqid"
OK, BAD_LABEL, BAD_ID, NEGATIVE_ID, BAD_VALUE, INFINITE = range(6)
ID_LIMIT = 2**31 - 1  # stands for every id from here up
FLOAT32_MAX = float(np.finfo(np.float32).max)
POWERS = 10.0 ** np.arange(309)

# Unsigned positions spare each read a test for a negative index.
U = np.uint64
_inline = numba.njit(inline="always")
_plain = numba.njit(error_model="numpy", forceinline=True)  # so that no path for errors is left


@_inline
def _digit(text: Any, at: Any) -> Any:
    return U(np.uint8(text[at] - ZERO))


@_inline
def _integer(text: Any, at: Any) -> Any:
    """(the number, which wraps past 19 digits; the position after it)."""
    number = U(0)
    while _digit(text, at) < U(10):
        number = number * U(10) + _digit(text, at)
        at += U(1)
    return number, at


@_inline
def _ends_token(byte: Any) -> Any:
    return byte <= SPACE or byte in (HASH, COMMA)


@_plain
def _float(text: Any, at: Any) -> Any:
    """(the number, or NaN if the token is not one; the position after it)."""
    sign = -1.0 if text[at] == MINUS else 1.0
    at += U(text[at] == MINUS or text[at] == PLUS)
    number, exponent, digits, fraction = 0.0, 0, 0, 0
    while True:
        if _digit(text, at) < U(10):
            if number < 1e18:
                number = number * 10 + _digit(text, at)
                exponent -= fraction
            else:
                exponent += 1 - fraction
            digits += 1
        elif text[at] == DOT and not fraction:
            fraction = 1
        else:
            break
        at += U(1)
    if text[at] | 32 == E:
        negative = text[at + U(1)] == MINUS
        start = at + U(1 + (negative or text[at + U(1)] == PLUS))
        power, at = _integer(text, start)
        digits *= at > start
        size = 999 if at - start > U(9) else int(np.int64(min(power, U(999))))
        exponent += -size if negative else size
    if not digits or not _ends_token(text[at]):
        return np.nan, at
    scale = POWERS[min(abs(exponent), 308)]
    return sign * (number / scale if exponent < 0 else number * scale), at


@_plain
def _scan(
    text: Any, size: Any, buckets: Any, labels: Any, starts: Any, ids: Any, values: Any, fields: Any
) -> Any:
    """Parse whole lines into CSR arrays. A label that is absent is NaN.

    With `buckets`, ids are hashed into that range. `fields` is written only for libffm tokens.

    Returns:
        (status, the position of the token at fault, rows, entries, those that have a field,
        those whose value is not 1).
    """
    at, rows, entries, with_field, not_one = U(0), 0, U(0), 0, 0
    label, started = np.nan, False
    starts[0] = 0
    while at < size:
        token = at
        number, at = _integer(text, at)
        if text[at] == COLON and at > token:
            if text[at + U(1)] == ZERO + 1 and text[at + U(2)] <= SPACE:  # the usual token
                digits, value = at - token, 1.0
                at += U(2)
            else:
                digits = at - token
                second, after = _integer(text, at + U(1))
                if text[after] == COLON and after > at + U(1):
                    fields[entries] = min(number, U(ID_LIMIT))
                    with_field += 1
                    number, digits, at = second, after - at - U(1), after
                value, at = _float(text, at + U(1))
                if not abs(value) <= FLOAT32_MAX:
                    return (BAD_VALUE if np.isnan(value) else INFINITE), token, 0, U(0), 0, 0
                not_one += value != 1
            if buckets:
                number = ((number * U(0x9E3779B97F4A7C15)) >> U(32)) % U(buckets)
            elif digits > U(19) or number > U(ID_LIMIT):
                number = U(ID_LIMIT)
            ids[entries], values[entries] = number, value
            entries, started = entries + U(1), True
            at += U(text[at] == SPACE)
            continue
        at = token
        if text[at] in (NEWLINE, RETURN):
            if started:
                labels[rows], starts[rows + 1] = label, entries
                rows, label, started = rows + 1, np.nan, False
            at += U(1)
        elif text[at] in (SPACE, TAB, COMMA, 0x1A):
            at += U(1)
        elif text[at] == HASH:
            while text[at] != NEWLINE and text[at] != RETURN:
                at += U(1)
        elif text[at] == Q and text[at + U(1)] == Q_I and text[at + U(2)] == Q_D:
            while not _ends_token(text[at]):
                at += U(1)
        else:
            label, at = _float(text, at)
            if started or not np.isfinite(label):
                status = BAD_ID if started or text[at] == COLON else BAD_LABEL
                if text[token] == MINUS and text[at] == COLON:
                    status = NEGATIVE_ID
                return status, token, 0, U(0), 0, 0
            started = True
    return OK, at, rows, entries, with_field, not_one


def counter() -> Any:
    """(text, size, out) → at least the number of rows, and of entries."""

    @numba.cfunc("void(CPointer(u1), i8, CPointer(i8))")
    def count(text: Any, size: Any, out: Any) -> None:
        lines = colons = np.int32(0)
        for at in range(size):
            lines = np.int32(lines + ((text[at] == NEWLINE) | (text[at] == RETURN)))
            colons = np.int32(colons + (text[at] == COLON))
        out[0], out[1] = lines, colons

    return count


def scanner() -> Any:
    """`_scan`, with its result in one more array."""
    arrays = ", ".join(f"CPointer({kind})" for kind in ["f8", "i8", "i4", "f4", "i4", "i8"])

    @numba.cfunc(f"void(CPointer(u1), u8, u8, {arrays})", error_model="numpy")
    def scan(
        text: Any,
        size: Any,
        buckets: Any,
        labels: Any,
        starts: Any,
        ids: Any,
        values: Any,
        fields: Any,
        out: Any,
    ) -> None:
        found = _scan(text, size, buckets, labels, starts, ids, values, fields)
        out[0], out[1], out[2], out[3], out[4], out[5] = found

    return scan
