"""The pages are written for GitHub's Markdown. This adapts them for MkDocs."""

import re


def on_page_markdown(markdown, **_):
    """GitHub needs a backslash before a bar in a table's code, and MkDocs would print it."""
    return re.sub(r"`[^`\n]+`", lambda code: code[0].replace("\\|", "|"), markdown)
