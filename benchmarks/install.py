"""Finds the peers, or installs them under .peers/, apart from nestla's own environment."""

import functools
import shutil
import subprocess
import sys
from pathlib import Path

HOME = Path(__file__).resolve().parents[1] / ".peers"
R_PACKAGES = (
    "mgcv",
    "lme4",
    "lmerTest",
    "glmmTMB",
    "flexsurv",
    "mmrm",
    "ordinal",
    "qgam",
    "gamlss",
    "fixest",
    "jsonlite",
)


def succeeds(*command: object) -> bool:
    return bool(shutil.which(str(command[0]))) and not subprocess.run(command, capture_output=True).returncode


@functools.cache
def rscript() -> Path | str:
    own = HOME / "r" / "bin" / "Rscript"
    for candidate in (own, "Rscript"):
        if succeeds(candidate, "-e", "; ".join(f"library({name})" for name in R_PACKAGES)):
            return candidate
    installer = next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)
    if installer is None:
        sys.exit(f"The benchmarks need R with {', '.join(R_PACKAGES)}, or micromamba to install them.")
    packages = ("r-base", *(f"r-{name.lower()}" for name in R_PACKAGES))
    subprocess.run([installer, "create", "-qy", "-p", HOME / "r", "-c", "conda-forge", *packages], check=True)
    return own


@functools.cache
def peer_python(*packages: str) -> Path:
    home = HOME / packages[0]
    python = home / "bin" / "python"
    if not succeeds(python, "-c", f"import {', '.join(packages)}"):
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *packages, "pandas"], check=True)
    return python
