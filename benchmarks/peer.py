"""Times nestla or GPBoost on one table. run.py calls it with a JSON file that describes the job."""

import json
import re
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd


def nestla_steps(job, table):
    import nestla

    def fit(rows):
        model = nestla.fit(rows, job["formula"], **job["options"])
        model.summary()
        return model

    def save(model):
        model.predict(table).eta.to_numpy().tofile(job["eta"])
        fixed = pd.DataFrame(model.summary().fixed_effects)
        fixed.estimate.to_numpy().tofile(job["fixed"])
        fixed.std_error.to_numpy().tofile(job["se"])

    fit(table.sample(2_000, random_state=0))  # loads the compiled kernels, which are no part of a fit
    return lambda: fit(table), save


def gpboost_steps(job, table):
    import gpboost

    groups = table[job["groups"]]
    fixed = pd.get_dummies(table.drop(columns=["y", *job["groups"]]), drop_first=True)
    design = fixed.assign(intercept=1).to_numpy(float)
    likelihood = {"gaussian": "gaussian", "binomial": "bernoulli_logit"}[job["family"]]

    def save(model):
        effects = np.asarray(model.predict_training_data_random_effects()).sum(axis=1)
        coefficients = np.atleast_2d(model.get_coef())[0]
        (design @ coefficients + effects).tofile(job["eta"])
        np.roll(coefficients, 1).tofile(job["fixed"])

    return lambda: gpboost.GPModel(group_data=groups, likelihood=likelihood).fit(y=table.y, X=design), save


def resident_megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def main(job):
    fit, save = {"nestla": nestla_steps, "gpboost": gpboost_steps}[job["peer"]](job, pd.read_csv(job["table"]))
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    before, seconds, peaks = resident_megabytes("VmRSS"), [], []
    for _ in range(job["repeats"]):
        began = time.perf_counter()
        model = fit()
        seconds.append(time.perf_counter() - began)
        peaks.append(resident_megabytes("VmHWM") - before)
    save(model)
    print(json.dumps({"seconds": min(seconds), "megabytes": peaks[0]}))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
