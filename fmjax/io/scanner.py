"""The byte scanner for libsvm, libFM and libffm text, as CPU kernels.

The text must end with a newline, so that no loop needs to look for its end.
"""

from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir

from fmjax.kernels.builder import Compiled, Int, Kernel, Variable
from fmjax.kernels.vectors import F32, I64, call

TAB, NEWLINE, RETURN, SPACE, HASH, PLUS, COMMA, MINUS, DOT, ZERO, COLON = b"\t\n\r #+,-.0:"
END_OF_FILE = 0x1A  # which DOS programs write
OK, BAD_LABEL, BAD_ID, NEGATIVE_ID, BAD_VALUE, INFINITE = range(6)
ID_LIMIT = 2**31 - 1  # stands for every id from here up
GOLDEN = 0x9E3779B97F4A7C15 - 2**64  # the factor of Fibonacci hashing, as a signed number
POWERS = 10.0 ** np.arange(309)
F64 = ir.DoubleType()
_BYTES, _WORDS, _INTS = (np.zeros(1, kind) for kind in (np.uint8, np.int64, np.int32))


@cache
def counter() -> Compiled:
    """(text, size, out) → in `out`, at least the number of rows, and of entries."""
    k = Kernel()
    text, size, out = k.integers("text", _BYTES), k.integer("size"), k.integers("out", _WORDS)
    lines, colons = Variable(k, 0), Variable(k, 0)
    chunk = ir.VectorType(ir.IntType(8), 64)

    def matches(at: Int, byte: int) -> Int:
        equal = k.b.icmp_unsigned(
            "==", k.b.load(text.address(at), align=1, typ=chunk), chunk([byte] * 64)
        )
        return Int(k.b, call(k.b, "llvm.ctpop.i64", I64, k.b.bitcast(equal, I64)))

    with k.loop(0, size - 63, 64) as at:
        lines.set(lines.get() + matches(at, NEWLINE) + matches(at, RETURN))
        colons.set(colons.get() + matches(at, COLON))
    out[0], out[1] = lines.get() + 64, colons.get() + 64  # for the bytes after the last chunk
    return k.finish()


@cache
def scanner() -> Compiled:
    """Parses whole lines into CSR arrays. A label that is absent is NaN.

    It takes `text`, `size`, `powers`, and `buckets` to hash the ids into, or 0. It fills `labels`,
    `starts`, `ids`, `values`, and for libffm tokens `fields`. `out` gets (the status, the position
    of the token at fault, rows, entries, those that have a field, those whose value is not 1).
    """
    return _Scanner().build()


def _any_of(byte: Int, *choices: int) -> Int:
    return sum((byte.equals(choice) for choice in choices[1:]), byte.equals(choices[0]))


def _is_digit(byte: Int) -> Int:
    return (byte > ZERO - 1) & (byte < ZERO + 10)


def _ends_token(byte: Int) -> Int:
    return (byte < SPACE + 1) + _any_of(byte, HASH, COMMA)


class _Scanner:
    """Emits the kernel. A float64 is carried as its bits."""

    def __init__(self) -> None:
        self.k = k = Kernel(keeps_denormals=True)
        self.text, self.buckets = k.integers("text", _BYTES), k.integer("buckets")
        self.powers, self.labels, self.starts, self.out = (
            k.integers(name, _WORDS) for name in ("powers", "labels", "starts", "out")
        )
        self.ids, self.values, self.fields = (
            k.integers(name, _INTS) for name in ("ids", "values", "fields")
        )
        self.at, self.rows, self.entries, self.with_field, self.not_one, self.started = (
            Variable(k, 0) for _ in range(6)
        )
        self.nan = self.bits(F64(np.nan))
        self.label = Variable(k, self.nan)

    def build(self) -> Compiled:
        k, size = self.k, self.k.integer("size")
        self.starts[0] = 0
        with k.repeat(lambda: self.at.get() < size):
            token = self.at.get()
            number = self.integer()
            with k.either(self.byte().equals(COLON) & (self.at.get() > token)) as (entry, other):
                with entry:
                    self.entry(token, number)
                with other:
                    self.at.set(token)
                    self.between_entries(token)
        counts = self.at, self.rows, self.entries, self.with_field, self.not_one
        for place, count in enumerate(counts, 1):
            self.out[place] = count.get()
        return k.finish()

    def entry(self, token: Int, first: Int) -> None:
        """`id:value` or `field:id:value`, from its first colon."""
        k, entry, colon = self.k, self.entries.get(), self.at.get()
        number, digits = Variable(k, first), Variable(k, colon - token)
        value = Variable(k, int(np.float32(1).view(np.int32)))
        is_one = self.byte(1).equals(ZERO + 1)
        is_one &= self.byte(1 + is_one) < SPACE + 1  # it reads no further than the last newline
        with k.either(is_one) as (usual, other):
            with usual:
                self.skip(2)
            with other:
                self.skip(1)
                second = self.integer()
                has_field = self.byte().equals(COLON) & (self.at.get() > colon + 1)
                with k.when(has_field):
                    self.fields[entry] = self.limited(first, colon - token)
                    self.with_field.set(self.with_field.get() + 1)
                    number.set(second)
                    digits.set(self.at.get() - colon - 1)
                self.at.set(has_field.choose(self.at.get(), colon) + 1)
                value.set(self.value(token))
        self.ids[entry] = self.limited(number.get(), digits.get())
        with k.when(self.buckets):
            mixed = k.b.lshr((number.get() * GOLDEN).value, I64(32))
            self.ids[entry] = Int(k.b, k.b.urem(mixed, self.buckets.value))
        self.values[entry] = value.get()
        self.entries.set(entry + 1)
        self.started.set(Int(k.b, 1))
        self.skip(self.byte().equals(SPACE))

    def value(self, token: Int) -> Int:
        """The bits of an entry's float32."""
        b, is_negative, value = self.k.b, self.byte().equals(MINUS), self.number()
        status = (is_negative & self.byte().equals(COLON)).choose(NEGATIVE_ID, BAD_VALUE)
        self.fail(self.holds("uno", value, 0), status, token)
        largest = float(np.finfo(np.float32).max)
        self.fail(
            self.holds(">", value, largest) + self.holds("<", value, -largest), INFINITE, token
        )
        self.not_one.set(self.not_one.get() + self.holds("!=", value, 1))
        return Int(b, b.zext(b.bitcast(b.fptrunc(value, F32), ir.IntType(32)), I64))

    def between_entries(self, token: Int) -> None:
        """The end of a line, a separator, a comment, `qid:…`, or a label."""
        k, byte = self.k, self.byte()
        ends_line = _any_of(byte, NEWLINE, RETURN)
        with k.when(ends_line & self.started.get()):
            row = self.rows.get()
            self.labels[row], self.starts[row + 1] = self.label.get(), self.entries.get()
            self.rows.set(row + 1)
            self.label.set(self.nan)
            self.started.set(Int(k.b, 0))
        self.skip(ends_line + _any_of(byte, SPACE, TAB, COMMA, END_OF_FILE))
        with (
            k.when(byte.equals(HASH)),
            k.repeat(lambda: _any_of(self.byte(), NEWLINE, RETURN).equals(0)),
        ):
            self.skip(1)
        with (
            k.when(byte.equals(ord("q"))),
            k.when(self.byte(1).equals(ord("i"))),
            k.when(self.byte(2).equals(ord("d"))),
            k.repeat(lambda: _ends_token(self.byte()).equals(0)),
        ):
            self.skip(1)
        with k.when(self.at.get().equals(token)):
            label, started = self.number(), self.started.get()
            finite = self.holds("<", label, np.inf) & self.holds(">", label, -np.inf)
            before_colon = self.byte().equals(COLON)
            status = (started + before_colon).choose(BAD_ID, BAD_LABEL)
            status = (byte.equals(MINUS) & before_colon).choose(NEGATIVE_ID, status)
            self.fail(started + finite.equals(0), status, token)
            self.label.set(self.bits(label))
            self.started.set(Int(k.b, 1))

    def integer(self) -> Int:
        """Read digits. The number wraps past 19 of them."""
        number = Variable(self.k, 0)
        with self.k.repeat(lambda: _is_digit(self.byte())):
            number.set(number.get() * 10 + (self.byte() - ZERO))
            self.skip(1)
        return number.get()

    def number(self) -> Any:
        """Read a float64, which is NaN if the token is not a number."""
        k, b = self.k, self.k.b
        negative = self.sign()
        mantissa, exponent, digits = (Variable(k, 0) for _ in range(3))

        def read_digits(in_fraction: int) -> None:
            with k.repeat(lambda: _is_digit(self.byte())):
                fits = mantissa.get() < 9 * 10**17
                mantissa.set(
                    fits.choose(mantissa.get() * 10 + (self.byte() - ZERO), mantissa.get())
                )
                exponent.set(exponent.get() + fits.equals(0) - in_fraction)
                digits.set(digits.get() + 1)
                self.skip(1)

        read_digits(0)
        with k.when(self.byte().equals(DOT)):
            self.skip(1)
            read_digits(1)
        with k.when(_any_of(self.byte(), *b"eE")):
            self.skip(1)
            below_one, start = self.sign(), self.at.get()
            with k.repeat(lambda: self.byte().equals(ZERO)):
                self.skip(1)
            significant, power = self.at.get(), self.integer()
            power = (self.at.get() - significant > 9).choose(999, power.at_most(999))
            exponent.set(exponent.get() + power * below_one.choose(-1, 1))
            digits.set(digits.get() * (self.at.get() > start))
        small = exponent.get() < 0
        scale = self.powers[(exponent.get() * small.choose(-1, 1)).at_most(len(POWERS) - 1)]
        both = b.sitofp(mantissa.get().value, F64), b.bitcast(scale.value, F64)
        size = b.select(small.flag, b.fdiv(*both), b.fmul(*both))
        valid = (digits.get() > 0) & (_ends_token(self.byte()) > 0)
        return b.select(valid.flag, b.select(negative.flag, b.fneg(size), size), F64(np.nan))

    def sign(self) -> Int:
        """Skip a sign, if there is one, and return whether it is a minus."""
        byte = self.byte()
        self.skip(_any_of(byte, MINUS, PLUS))
        return byte.equals(MINUS)

    def limited(self, number: Int, digits: Int) -> Int:
        return ((digits > 19) + (number < 0)).choose(ID_LIMIT, number.at_most(ID_LIMIT))

    def fail(self, condition: Int, status: Int | int, token: Int) -> None:
        with self.k.when(condition):
            self.out[0], self.out[1] = status, token
            self.k.leave()

    def byte(self, ahead: Int | int = 0) -> Int:
        return self.text[self.at.get() + ahead]

    def skip(self, count: Int | int) -> None:
        self.at.set(self.at.get() + count)

    def holds(self, relation: str, x: Any, limit: float) -> Int:
        b = self.k.b
        return Int(b, b.zext(b.fcmp_ordered(relation, x, F64(limit)), I64))

    def bits(self, x: Any) -> Int:
        return Int(self.k.b, self.k.b.bitcast(x, I64))
