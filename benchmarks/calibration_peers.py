"""The best R package for a mixed or additive design, run on the same simulated studies by calibration.R.

Gaussian mixed models go to lmerTest, with Satterthwaite's df and a profile interval for an sd. Binomial and Poisson
ones go to glmer, with 15 nodes for one random intercept, and others to glmmTMB. Additive models go to mgcv by REML,
with bands that allow for the smoothing parameters and the intercept.
"""

import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from calibration_study import Study, missed, simulate

_IN_GLMER = ("binomial", "poisson")
_IN_GLMMTMB = (*_IN_GLMER, "gaussian", "nbinomial", "gamma", "beta", "zero-inflated-poisson", "zero-inflated-nbinomial")


def peer_of(study: Study) -> str | None:
    """Return the name of the R function or package for a study, or None if none of the four fits its model."""
    family = study.options.get("family")
    if study.marker:
        return None
    if "s(x)" in study.formula:
        return "mgcv" if family in (*_IN_GLMER, "gaussian") else None
    if "|" not in study.formula or family not in _IN_GLMMTMB:
        return None
    if "noise_formula" in study.options:
        return "glmmTMB"
    return "lmerTest" if family == "gaussian" else "glmer" if family in _IN_GLMER else "glmmTMB"


def peer_misses(name: str, seeds: range, rscript: str) -> dict[str, float]:
    """Return the peer's rate of misses in each output that it gives. A fit that fails misses in all of them."""
    studies = [simulate(name, seed) for seed in seeds]
    first = studies[0]
    job = {
        "peer": peer_of(first),
        "formula": first.formula,
        "options": first.options,
        "outputs": list(first.targets),
        "contrasts_arm": first.contrasted[0].arm.nunique() == 1,
        "studies": [
            {"table": each.table.to_dict("list"), "withheld": each.withheld.to_dict("list")} for each in studies
        ],
    }
    with tempfile.TemporaryDirectory() as folder:
        (given := Path(folder, "job.json")).write_text(json.dumps(job))
        subprocess.run(
            [rscript, Path(__file__).with_name("calibration.R"), given, found := Path(folder, "answers.json")],
            check=True,
        )
        answers = json.loads(found.read_text())
    pairs = list(zip(studies, answers, strict=True))
    return {
        output: float(
            np.mean([missed(study.targets[output], own[output]) if output in own else 1 for study, own in pairs])
        )
        for output in first.targets
        if any(output in own for own in answers)
    }
