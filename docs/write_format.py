"""Write the tables of docs/file-format.md from the schema. Run it after changing a record in `nestla.storage`."""

from pathlib import Path

from nestla.storage.archive import SCHEMAS
from nestla.storage.blocks import BLOCK
from nestla.storage.families import FAMILY
from nestla.storage.schema import REQUIRED, Record, records_in
from nestla.storage.terms import TERM
from nestla.storage.values import PRIOR

PAGE = Path(__file__).with_name("file-format.md")
MARK = "<!-- docs/write_format.py writes the rest from the schema. -->\n"


def row(record: Record) -> str:
    by_type: dict[str, list[str]] = {}
    for name, field in record.fields.items():
        by_type.setdefault(field.type.name, []).append(f"`{name}`" + "?" * (field.default is not REQUIRED))
    fields = "; ".join(f"{', '.join(names)}: {kind}" for kind, names in by_type.items())
    cells = f"`{record.name}`", fields.replace("*", r"\*"), record.about
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def page() -> str:
    groups = {"Families": FAMILY.parts, "Terms": TERM.parts, "Learned terms": BLOCK.parts, "Priors": PRIOR.parts}
    listed = {record for group in groups.values() for record in group}
    within = [record for record in records_in(FAMILY, TERM, BLOCK) if record not in listed]
    outer = [record for record in records_in(*SCHEMAS.values()) if record not in listed and record not in within]
    tables = {"Models and draws": outer, **groups, "Their parts": within}
    heading = "\n## {}\n\n| Kind | Fields | Meaning |\n|---|---|---|\n"
    written = (
        heading.format(title) + "".join(f"{row(record)}\n" for record in group) for title, group in tables.items()
    )
    return PAGE.read_text("utf-8").partition(MARK)[0] + MARK + "".join(written)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
