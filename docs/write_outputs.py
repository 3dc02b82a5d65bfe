"""Run the manual's code, and write what it prints and draws back into the pages. `make docs` runs this.

A `text` block straight after a `python` block is that block's output. A picture that a page shows is one that it saves.
"""

import contextlib
import io
import re
import shutil
import sys
import tempfile
from pathlib import Path

import pandas as pd

ROOT = Path(__file__).resolve().parents[1]
BLOCK = re.compile(
    r"^```python\n(?P<code>(?:(?!```).*\n)*)```\n(?:\n```text\n(?P<output>(?:(?!```).*\n)*)```\n)?", re.M
)
WIDE = ("display.width", 120, "display.max_columns", None)


def rerun(text, with_spark=True):
    """Return a page with the output that its code gives now."""
    names = {}

    def run(block):
        if "pyspark" in block["code"] and not with_spark:
            return block[0]
        with contextlib.redirect_stdout(io.StringIO()) as printed, pd.option_context(*WIDE):
            exec(block["code"], names)
        if block["output"] is None:
            return block[0]
        output = re.sub(r"(?m) +$", "", printed.getvalue()).strip("\n")
        return f"```python\n{block['code']}```\n\n```text\n{output}\n```\n"

    return BLOCK.sub(run, text)


def rewrite(page):
    text = page.read_text("utf-8")
    if not any(block["output"] is not None for block in BLOCK.finditer(text)):
        return
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("examples").symlink_to(ROOT / "examples")
        page.write_text(rerun(text), "utf-8")
        for picture in map(Path, re.findall(r"!\[.*\]\((.*)\)", text)):
            shutil.move(picture.name, page.parent / picture)


if __name__ == "__main__":
    for each in [Path(name).resolve() for name in sys.argv[1:]] or [
        ROOT / "README.md",
        *sorted(ROOT.glob("docs/*.md")),
    ]:
        rewrite(each)
