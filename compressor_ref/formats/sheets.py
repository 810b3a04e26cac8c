"""The rows of a table in a workbook or a CSV file, as text. Nothing in a cell is evaluated."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn
from unicodedata import normalize

from ..base.errors import InputError
from ..base.typed import INT32_MAX, squeezed, words
from ..base.wording import one_line

MOST_BYTES, MOST_ROWS, MOST_COLUMNS = 32 * 2**20, 10_000, 256
HEADER_WITHIN = 20  # rows: there may be a title above it
_UNCOMPUTED = "\0formula"


@dataclass(frozen=True)
class Row:
    path: Path
    number: int  # as a spreadsheet shows it
    cells: dict[str, str | None]  # by squeezed column name; None if the row ends before it

    def has(self, column: str) -> bool:
        return squeezed(column) in self.cells

    def refuse(self, column: str, problem: object) -> NoReturn:
        raise InputError(f"{self.path}, row {self.number}, column {column}: {problem}")

    def text(self, column: str, required: bool = True) -> str:
        """Empty if the cell is, or says None."""
        if not self.has(column):
            self.refuse(column, "the table has no such column")
        text = self.cells[squeezed(column)]
        if text is None:
            self.refuse(column, "the row ends before it")
        if text == _UNCOMPUTED:
            self.refuse(column, "it holds a formula with no saved value, and formulas are never evaluated")
        if text.lower() in ("", "none", "null", "nan"):
            return self.refuse(column, "it is empty") if required else ""
        return text

    def number_in(self, column: str) -> int:
        return self._whole(column, normalize("NFKC", self.text(column)))

    def numbers_in(self, column: str, count: int) -> list[int] | None:
        text = self.text(column, required=False)
        numbers = [self._whole(column, word) for word in words(text)]
        if text and len(numbers) != count:
            self.refuse(column, f"{text[:40]!r} has {len(numbers)} values, but needs {count}; keep such cells as text")
        return numbers if text else None

    def _whole(self, column: str, text: str) -> int:
        # Spreadsheets write 4096 as 4096.0 or 4.096E+03. But 1.000 is a thousand in some countries.
        is_number = re.fullmatch(r"\+?\d{1,12}(\.\d{0,16})?([eE]\+?\d{1,2})?", text)
        number = Decimal(text if is_number and not re.fullmatch(r"[1-9]\d{0,2}\.000", text) else -1)
        if not 0 <= number <= INT32_MAX or number != number.to_integral_value():
            self.refuse(column, f"{text[:40]!r} is not a whole number from 0 to {INT32_MAX}, without separators")
        return int(number)


def read_rows(path: Path, key_column: str) -> list[Row]:
    """The rows below the header, which is the first row that names `key_column`. Empty rows are left out."""
    try:
        _refuse_oversize(path, path.stat().st_size)
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    for sheet in _workbook(path, data) if data.startswith(b"PK\x03\x04") else _delimited(path, data):
        numbered = enumerate(sheet, 1)
        for number, cells in islice(numbered, HEADER_WITHIN):
            if squeezed(key_column) in (header := [squeezed(normalize("NFKC", cell)) for cell in cells]):
                return _below(path, number, header, numbered)
    raise InputError(f"{path} has no header with a column {key_column} in its first {HEADER_WITHIN} rows")


def _below(path: Path, at: int, header: list[str], numbered: Iterator[tuple[int, list[str]]]) -> list[Row]:
    if repeated := next((name for name in header if name and header.count(name) > 1), None):
        raise InputError(f"{path}, row {at}, column {repeated}: the header names it twice")
    rows: list[Row] = []
    for number, cells in numbered:
        texts = [cell.strip() for cell in cells]
        if not any(texts) or list(map(squeezed, texts)) == header:
            continue
        if any(texts[len(header) :]):
            problem = "it has more cells than the header; a list such as 0,11,17 needs quotes around it"
            raise InputError(f"{path}, row {number}, column {len(header) + 1}: {problem}")
        if len(rows) == MOST_ROWS:
            raise InputError(f"{path} has more than {MOST_ROWS} rows, which is the limit; split it")
        rows.append(Row(path, number, dict.fromkeys(header) | dict(zip(header, texts, strict=False))))
    return rows


def _refuse_oversize(path: Path, size: int) -> None:
    if size > MOST_BYTES:
        raise InputError(f"{path} holds {size >> 20} MiB, over the limit of {MOST_BYTES >> 20} MiB for a table")


def _delimited(path: Path, data: bytes) -> Iterator[Iterator[list[str]]]:
    """The file as each of the delimiters that spreadsheets use would cut it."""
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        row = data[: error.start].count(b"\n") + 1
        raise InputError(f"{path}, row {row}: it is not UTF-8 text; save it as CSV UTF-8, or as .xlsx") from None

    def rows(delimiter: str) -> Iterator[list[str]]:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        try:
            yield from reader
        except csv.Error as error:
            raise InputError(f"{path}, row {reader.line_num}: {error}") from None

    return map(rows, ",;\t")


def _workbook(path: Path, data: bytes) -> Iterator[Iterator[list[str]]]:
    """Each sheet, and first the one that CANN reads."""
    try:
        import openpyxl
    except ImportError:
        raise InputError(f"reading {path} needs openpyxl, which the ascend extra brings; or save it as CSV") from None

    def rows(name: str) -> Iterator[list[str]]:
        sheets = [book[name] for book in books]
        for sheet in sheets:
            sheet.reset_dimensions()  # the size that a file claims may be wrong
        try:
            for saved, typed in zip(
                *(sheet.iter_rows(max_col=MOST_COLUMNS, values_only=True) for sheet in sheets), strict=True
            ):
                yield _texts(saved, typed)
        except Exception as error:
            raise InputError(f"{path} is a damaged workbook: {one_line(error)}") from None

    try:
        _refuse_oversize(path, sum(entry.file_size for entry in zipfile.ZipFile(io.BytesIO(data)).infolist()))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of styles and extensions, which play no part here
            books = [
                openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=saved) for saved in (True, False)
            ]
    except InputError:
        raise
    except Exception as error:  # a damaged workbook raises nearly anything
        raise InputError(f"{path} is not a readable .xlsx workbook: {one_line(error)}") from None
    return map(rows, sorted((sheet.title for sheet in books[0].worksheets), key=lambda name: name != "Sheet1"))


def _texts(saved: Sequence[Any], typed: Sequence[Any]) -> list[str]:
    """A formula counts as the value that the spreadsheet saved with it."""
    if not any(each is not None for each in typed):
        return []
    pairs = zip(saved, typed, strict=True)
    return [str(value) if value is not None else "" if source is None else _UNCOMPUTED for value, source in pairs]
