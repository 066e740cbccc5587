"""Users' text files and tables, however an editor or a spreadsheet saved them."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path

from ottad.errors import UsageError

DELIMITERS = ",;\t|"


def read_text(path: Path, limit_mb: int) -> str:
    try:
        if path.stat().st_size > limit_mb * 1e6:
            raise UsageError(f"{path} is over the limit of {limit_mb} MB")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"can't read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None


def rows(text: str, delimiter: str, origin: Path) -> Iterator[tuple[int, list[str]]]:
    """Each row that isn't empty, with its line number and trimmed cells."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise UsageError(f"{origin}, row {reader.line_num}: {error}") from None
