"""How the file of a model's training rows was read, so that a file of new rows can be read in the same way."""

from nestla.data.files.cells import Reading
from nestla.storage.schema import TEXT, Named, Record, choice
from nestla.storage.values import NAMES

READING = Record(
    "reading",
    Reading,
    lambda f: Reading(None, f["encoding"], f["decimal"], f["date_format"], f["missing"], f["notations"]),
    "The options with which `nestla fit` read its table. A column's notation is `text`, `plain`, its decimal mark, or "
    "the format of its dates.",
    encoding=(TEXT | None)(lambda reading: reading.encoding),
    decimal=(choice(".", ",") | None)(lambda reading: reading.decimal),
    date_format=(TEXT | None)(lambda reading: reading.date_format),
    missing=NAMES(lambda reading: reading.missing),
    notations=Named(TEXT)(lambda reading: reading.notations),
)
