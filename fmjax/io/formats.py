"""Judge a file's format from its content, and hand it to that format's reader."""

import re
from collections.abc import Iterator
from importlib import import_module
from itertools import islice

from fmjax.config import Reading
from fmjax.errors import InputError
from fmjax.io.layout import Expected, find_layout
from fmjax.io.locations import DataFile
from fmjax.io.streams import open_bytes, open_text
from fmjax.io.table import Source

HEAD = 200  # lines, from which a text file's format is judged

# How a file starts → its reader in `fmjax.io.arrow`.
_BINARY = {rb"PAR1": "read_parquet", rb"ARROW1\0\0|\xff\xff\xff\xff": "read_feather"}
# How a file starts → what it is, for the formats that are refused.
_OTHER_BINARY = {
    rb"PK\x03\x04": "a zip archive or a workbook",
    rb"\xd0\xcf\x11\xe0": "a workbook",
    rb"\xfd7zXZ": "compressed with xz, and not with gzip, bz2 or zstd",
    rb"7z\xbc\xaf|Rar!\x1a|(?s:.{257})ustar[\0 ]": "an archive",
    rb"\x93NUMPY": "a NumPy array",
    rb"\x80[\x02-\x05]": "a pickle",
    rb"\x89HDF": "an HDF5 file",
    rb"SQLite format": "an SQLite database",
    rb"ORC[\0-\x1f]": "an ORC file",
    rb"Obj\x01": "an Avro file",
    rb"FEA1[\0-\x08]": "in version 1 of Feather",
    rb"%PDF-": "a PDF",
}
_OTHER_TEXT = {
    r"(?i)(\s*%.*\n)*\s*@relation\s": "in Weka's ARFF format",
    r"%%MatrixMarket": "in the Matrix Market format",
    r"\s*__label__": "in fastText's format",
    r"(?i)\s*<(\?xml|!doctype|html|table)": "XML or HTML",
    r'\s*\[\s*(\{\s*"|\[)': "one JSON array, and not JSON lines",
}
# Optional numbers and a tag, then a bar with a namespace and features that spaces separate.
_VOWPAL_WABBIT = re.compile(
    r"(?:[-+\d.:e]+(?:,[-+\d.:e]+)* ){0,9}(?:[^\s|,;]+ ?)?(?:\|[^\s|]*(?: +[^\s|]+)+ *)+\s*"
)
_JSON_OBJECT = re.compile(r'(\s*(#|//|```).*\n)?\s*\{\s*["}]')  # its reader refuses a comment


def read_file(
    file: DataFile, reading: Reading, expected: Expected, cells: int | None
) -> Iterator[Source]:
    """Yield the file in one or more parts of about `cells` cells, or whole if that is None."""
    with open_bytes(file) as stream:
        start = stream.read(512)
    for magic, reader in _BINARY.items():
        if re.match(magic, start):
            return getattr(import_module("fmjax.io.arrow"), reader)(file, cells)
    for magic, kind in _OTHER_BINARY.items():
        if re.match(magic, start):
            raise _refusal(file, kind)

    with open_text(file, reading.encoding) as text:
        head = list(islice(text, HEAD))
    opening = "".join(line[:1000] for line in head)
    if any("\0" in line for line in head):
        raise InputError(
            f'{file.name} holds zero bytes; if it is UTF-16, set data.encoding="utf-16"'
        )
    if _JSON_OBJECT.match(opening):
        from fmjax.io.json_lines import read_json_lines

        return read_json_lines(file, reading.encoding, cells)
    if reading.separator is None:
        from fmjax.io.sparse_text import looks_sparse, read_sparse

        if looks_sparse(head):
            return read_sparse(file, expected.buckets, cells)
        for pattern, kind in _OTHER_TEXT.items():
            if re.match(pattern, opening):
                raise _refusal(file, kind)
        if _looks_like_vowpal_wabbit(head):
            raise _refusal(file, "in Vowpal Wabbit's format (if it is a table, set data.separator)")
    from fmjax.io.delimited import read_delimited

    return read_delimited(find_layout(file, head, reading, expected), cells)


def _looks_like_vowpal_wabbit(head: list[str]) -> bool:
    """Every line has its form. A table with bars between its cells has a header or no spaces."""
    lines = [line[:300].rstrip("|") for line in head if line.strip()]
    if not (lines and all("|" in line and _VOWPAL_WABBIT.fullmatch(line) for line in lines)):
        return False
    unlike_a_table = re.compile(r"^\||^[-+\d.]+\S* (\S+ )*?\S*\||:[-+\d.]")
    return all(map(unlike_a_table.search, lines))


def _refusal(file: DataFile, kind: str) -> InputError:
    return InputError(f"{file.name} is {kind}; save it as CSV, Parquet, JSON lines or libsvm")
