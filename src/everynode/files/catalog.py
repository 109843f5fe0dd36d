"""Reads and writes catalogs of instance types, and reads price lists.

Both are CSV. People often edit them in a spreadsheet, so the reader also accepts what spreadsheets save:
other delimiters, decimal commas, currency signs, and a title above the header.
"""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from everynode.errors import CannotRun
from everynode.files.text import decode_text
from everynode.model.catalog import Catalog, InstanceType
from everynode.model.quantities import CPU, MEMORY, PODS, amount_of, format_resources

LARGEST_CATALOG = 16 * 1024**2
MOST_ROWS = 50_000
BUILT_IN = "the built-in catalog"

_KUBELET_MAX_PODS = 110
_LEAST_MEMORY = 16 * 1024**2
_LABEL = "label:"
_PRICE_COLUMNS = ("name", "price")
_CATALOG_COLUMNS = (*_PRICE_COLUMNS, CPU, MEMORY)
_UNKNOWN_PRICE = "unknown"
_SOURCE_LINE = re.compile(r"# Source: ([^\r\n]{1,200})")
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50
_RESOURCE = re.compile(r"cpu|memory|pods|ephemeral-storage|hugepages-\w+|[\w.-]+/[\w.-]+")
_NUMERIC_LABEL = re.compile(r"(?:cpus?|memory|generation|count|bandwidth|nvme|mhz)$")
_BLANKS = frozenset({"", "-", "–", "—", "n/a", "#n/a", "na", "null"})
_SUMMARY = re.compile(r"(?:grand |sub-?)?totals?|sum|average|.+ total", re.IGNORECASE)
_CURRENCY = re.compile(r"^(?:US\$|[$€£¥]|USD|EUR|GBP)|(?:[$€£¥]|USD|EUR|GBP)$")
_NUMBER = re.compile(r"([+-]?[0-9.,]*[0-9][0-9.,]*)(.*)")
_GROUPED = r"[+-]?[1-9][0-9]{{0,2}}(?:{0}[0-9]{{3}})+(?:{1}[0-9]*)?"
_GROUPED_BY = {",": re.compile(_GROUPED.format(",", r"\.")), ".": re.compile(_GROUPED.format(r"\.", ","))}


class _Row(NamedTuple):
    line: int
    cells: dict[str, str]


def load_catalog(path: str | Path | None = None) -> Catalog:
    """Read the catalog at `path`, or the built-in one if there is no path."""
    if not path:
        shipped = parse_catalog(files(__package__).joinpath("catalog.csv").read_bytes(), BUILT_IN)
        return Catalog(shipped.types, shipped.source, built_in=True)
    return parse_catalog(_read(path), str(path))


def parse_catalog(data: bytes, source: str) -> Catalog:
    """Parse a catalog's CSV. `source` names it in errors, and in reports together with its Source line."""
    text = _text(data, source)
    rows = _table(text, source, _CATALOG_COLUMNS)
    decimal = _decimal_mark(rows, source)
    types: dict[object, tuple[int, InstanceType]] = {}
    for line, cells in rows:
        try:
            new = _instance_type(cells, decimal)
        except ValueError as error:
            raise CannotRun(f"{source}, line {line}: {error}") from None
        first, old = types.setdefault((new.name, frozenset(new.labels.items())), (line, new))
        if (old.price, old.allocatable) != (new.price, new.allocatable):
            raise CannotRun(f"{source}, line {line}: {new.name} is on line {first} too, with other figures")
    if stated := _SOURCE_LINE.match(text):
        source = f"{source} ({stated[1].rstrip(',; ')})"
    if ignored := _ignored_columns(rows):
        source = f"{source} (ignored columns: {', '.join(ignored)[:200]})"
    return Catalog((each for _, each in types.values()), source)


def load_prices(path: str | Path) -> dict[str, float]:
    """Read a CSV file with the columns `name` and `price`, and return the price of each instance type."""
    source = str(path)
    rows = _table(_text(_read(path), source), source, _PRICE_COLUMNS)
    decimal = _decimal_mark(rows, source)
    prices: dict[str, tuple[int, float]] = {}
    for line, cells in rows:
        try:
            _require(cells, _PRICE_COLUMNS)
            price = _price(cells["price"], decimal)
        except ValueError as error:
            raise CannotRun(f"{source}, line {line}: {error}") from None
        if price is None:
            continue
        first, known = prices.setdefault(cells["name"], (line, price))
        if known != price:
            raise CannotRun(f"{source}, line {line}: {cells['name']} has another price on line {first}")
    return {name: price for name, (_, price) in prices.items()}


def format_catalog(catalog: Catalog) -> str:
    """Return a catalog as CSV that `parse_catalog` reads back."""
    first = (CPU, MEMORY, PODS)
    resources = [*first, *sorted({name for each in catalog.types for name in each.allocatable} - {*first})]
    keys = sorted(catalog.label_keys)
    text = io.StringIO()
    text.write(f"# Source: {' '.join(catalog.source.split())}\n")
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["name", "price", *resources, *(_LABEL + key for key in keys)])
    for each in catalog.types:
        amounts = format_resources(each.allocatable)
        price = f"{each.price:.6f}".rstrip("0").rstrip(".") if each.priced else _UNKNOWN_PRICE
        labels = (each.labels.get(key, "") for key in keys)
        writer.writerow([each.name, price, *(amounts.get(name, "") for name in resources), *labels])
    return text.getvalue()


def _read(path: str | Path) -> bytes:
    try:
        with Path(path).open("rb") as file:
            data = file.read(LARGEST_CATALOG + 1)
    except OSError as error:
        raise CannotRun(f"{path}: cannot be read: {error.strerror}") from None
    if len(data) > LARGEST_CATALOG:
        raise CannotRun(f"{path}: a catalog is limited to {LARGEST_CATALOG // 1024**2} MiB")
    return data


def _text(data: bytes, source: str) -> str:
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise CannotRun(f"{source}: is a workbook or an archive; save the sheet as CSV")
    return decode_text(data, source)


def _table(text: str, source: str, required: Sequence[str]) -> list[_Row]:
    """Return the rows below the header that has the `required` columns. There must be at least one."""
    try:
        rows = list(_rows(text, source, required))
    except csv.Error as error:
        raise CannotRun(f"{source}: is not valid CSV: {error}") from None
    if not rows:
        raise CannotRun(f"{source}: has no instance types below its header")
    return rows


def _rows(text: str, source: str, required: Sequence[str]) -> Iterator[_Row]:
    """Yield the rows of the table, skipping empty rows, comments, totals and repeats of the header."""
    lines = io.StringIO(text, newline=None).readlines()
    start, delimiter, header = _header(lines, source, required)
    reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True)
    for count, written in enumerate(reader):
        line, cells = start + 1 + reader.line_num, [_clean(cell) for cell in written]
        if count >= MOST_ROWS:
            raise CannotRun(f"{source}: a catalog is limited to {MOST_ROWS:,} rows")
        is_header = all(_column(cell) == title for cell, title in zip(cells, header, strict=False))
        if not any(cells) or cells[0].startswith(("#", "```")) or is_header:
            continue
        if any(cells[len(header) :]):
            raise CannotRun(
                f"{source}, line {line}: has {len(cells)} cells, but the header has {len(header)}; "
                f"put quotes around a value that has {delimiter!r} in it"
            )
        row = _Row(line, dict(zip(header, cells + [""] * len(header), strict=False)))
        if not _SUMMARY.fullmatch((row.cells["name"] or cells[0]).removesuffix(":")):
            yield row


def _header(lines: list[str], source: str, required: Sequence[str]) -> tuple[int, str, list[str]]:
    """Find the header, and return its line index, the file's delimiter and the column names.

    Each delimiter is tried on each of the first lines, until one gives all the required columns.
    """
    missing = list(required)
    for number, line in enumerate(lines[:_HEADER_WITHIN]):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = [_column(_clean(cell)) for cell in cells]
            missing = min(missing, [name for name in required if name not in header], key=len)
            if missing:
                continue
            for name in filter(None, header):
                if header.count(name) > 1:
                    raise CannotRun(f"{source}, line {number + 1}: has two columns named {name}")
            return number, delimiter, header
    raise CannotRun(f"{source}: has no column named {' or '.join(missing)}; it needs {','.join(required)}")


def _clean(cell: str) -> str:
    """Strip a cell, and remove the apostrophe or formula with which a spreadsheet marks text."""
    cell = cell.strip().strip("\ufeff\u200b")
    return cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell.removeprefix("'")


def _column(title: str) -> str:
    """Return the column name for a header cell.

    Label keys are case sensitive, so a title is lowercased only if it has plainly been restyled, as in
    `Ephemeral Storage` or `LABEL:ZONE`.
    """
    marker = _LABEL if title.lower().startswith(_LABEL) else ""
    key = title[len(marker) :].strip()
    domain = key.rpartition("/")[0]
    restyled = " " in key or title.isupper() or domain != domain.lower()
    if restyled or not (marker or domain or key.startswith("hugepages-")):
        key = re.sub(r"\s+", "-", key.lower()).replace("ephemeral_storage", "ephemeral-storage")
    # In a huge page size, the unit must have its capital letter, as in hugepages-2Mi.
    return marker + re.sub(r"^(hugepages-[0-9]+)([kmg])i$", lambda size: f"{size[1]}{size[2].upper()}i", key)


def _ignored_columns(rows: list[_Row]) -> list[str]:
    """Return the columns that have values but are not read, such as `max pods` written for `pods`."""
    return [
        column
        for column in rows[0].cells
        if column
        and not (column in _CATALOG_COLUMNS or column.startswith(_LABEL) or _RESOURCE.fullmatch(column))
        and any(row.cells[column].lower() not in _BLANKS for row in rows)
    ]


def _decimal_mark(rows: list[_Row], source: str) -> str:
    """Return the decimal mark that the prices use, or an empty string if no price shows it.

    Beside a price of 0,096, one of 1.152 may be a slip or mean 1152. That is refused, unless a price such as
    1.152,50 shows that the file groups its digits.
    """
    numbers = {row.line: re.sub(r"[^0-9.,]", "", row.cells["price"]) for row in rows}
    marks = {line: re.sub(r"[0-9]", "", number) for line, number in numbers.items()}
    if both := next((each for each in marks.values() if len(set(each)) == 2), None):
        return both[-1]
    single = {line: mark for line, mark in marks.items() if len(mark) == 1}
    unclear = {line for line, mark in single.items() if _GROUPED_BY[mark].fullmatch(numbers[line])}
    decimal = next((mark for line, mark in single.items() if line not in unclear), "")
    if decimal and (line := min((each for each in unclear if single[each] != decimal), default=0)):
        raise CannotRun(
            f"{source}, line {line}: the {single[line]!r} in {numbers[line]!r} could mark decimals or "
            f"thousands; use {decimal!r} for decimals, and nothing for thousands"
        )
    return decimal


def _plain(text: str, decimal: str) -> str:
    """Rewrite a number without digit grouping and with a decimal point. A unit after it is kept."""
    found = _NUMBER.fullmatch(re.sub(r"[\s'’]", "", text))
    if not found:
        return text
    number, unit = found.groups()
    if _GROUPED_BY[","].fullmatch(number) and (decimal != "," or "." in number):
        if not decimal and "." not in number:
            raise ValueError(f"the comma in {text!r} could mark decimals or thousands; write it without one")
        return number.replace(",", "") + unit
    if decimal == "," and _GROUPED_BY["."].fullmatch(number):
        number = number.replace(".", "")
    return number.replace(",", ".") + unit


def _require(cells: dict[str, str], columns: Sequence[str]) -> None:
    for column in columns:
        if cells[column].lower() in _BLANKS:
            raise ValueError(f"{cells['name'][:60] or 'the row'} has no {column}")


def _price(cell: str, decimal: str) -> float | None:
    """Return the price in a cell, or None if the cell says that it is unknown."""
    if cell.lower() == _UNKNOWN_PRICE:
        return None
    price = _plain(_CURRENCY.sub("", cell).strip(), decimal)
    if not re.fullmatch(r"\+?([0-9]{1,12}\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,2})?", price):
        raise ValueError(f"the price {cell[:60]!r} is not an amount such as 0.17")
    return float(price)


def _instance_type(cells: dict[str, str], decimal: str) -> InstanceType:
    """Convert one row of a catalog, or raise ValueError."""
    _require(cells, _CATALOG_COLUMNS)
    price = _price(cells["price"], decimal)
    allocatable, labels = {PODS: _KUBELET_MAX_PODS}, {}
    for column, cell in cells.items():
        if cell.lower() in _BLANKS:
            continue
        if column.startswith(_LABEL):
            labels[column.removeprefix(_LABEL)] = _label_value(column, cell, decimal)
        elif _RESOURCE.fullmatch(column):
            try:
                allocatable[column] = amount_of(column, re.sub(r"(?<=i)B$", "", _plain(cell, decimal)))
            except ValueError as error:
                raise ValueError(f"{column}: {error}") from None
    if allocatable[MEMORY] < _LEAST_MEMORY and not cells[MEMORY][-1].isalpha():
        raise ValueError(f"memory {cells[MEMORY]!r} is read as bytes; give it a unit, as in 16Gi or 3055Mi")
    return InstanceType(cells["name"], price or 0.0, allocatable, labels, priced=price is not None)


@lru_cache(maxsize=4096)
def _label_value(column: str, cell: str, decimal: str) -> str:
    """Return a label's value, undoing a spreadsheet's formatting such as `TRUE` and `8,192`."""
    if _NUMERIC_LABEL.search(column):
        cell = re.sub(r"[.,]0{1,2}$", "", cell)
    if cell in ("TRUE", "FALSE"):
        return cell.lower()
    if re.fullmatch(r"[0-9]{1,3}([,\s'’][0-9]{3})+", cell) or (
        decimal == "," and _GROUPED_BY["."].fullmatch(cell)
    ):
        return re.sub(r"[^0-9]", "", cell)
    return cell
