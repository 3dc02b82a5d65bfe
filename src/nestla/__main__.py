"""`python -m nestla`."""

from nestla.app.cli import app

app(prog_name="nestla")
