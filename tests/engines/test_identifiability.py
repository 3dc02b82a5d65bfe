"""Variances that a design cannot determine are named whatever the response, and no others are."""

import numpy as np
import pandas as pd
import pytest

import nestla

RING = {"ring": {node: [(node - 1) % 120, (node + 1) % 120] for node in range(120)}}


def visits(seed):
    """Three visits of 40 people. From seed to seed, the response puts different variances on their boundaries."""
    rng, row = np.random.default_rng(seed), np.arange(120)
    table = pd.DataFrame({"row": row, "id": row // 3, "visit": np.tile(list("abc"), 40), "x": rng.normal(size=120)})
    eta = seed % 3 * rng.normal(size=40)[table.id]
    return table.assign(
        name="p" + table.id.astype(str),
        home=np.maximum(table.id, 1),  # only two people share one
        half=row // 2,
        step=row % 2,
        w=rng.uniform(0.5, 2, 120),
        y=eta + rng.normal(size=120),
        count=rng.poisson(np.exp(0.5 * eta)),
        yes=eta + rng.logistic(size=120) > 0,
    )


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ visit + (0 + visit|id)", {}, r"cannot tell 'sigma', 'sd\(visit\[a\]\|id\)'"),
        ("y ~ (1|id) + (1|id:visit)", {}, r"cannot tell 'sigma', 'sd\(1\|id:visit\)' apart"),
        ("y ~ (1|id) + (1|name)", {}, r"cannot tell 'sd\(1\|id\)', 'sd\(1\|name\)' apart"),
        ("y ~ (1|id) + (1|name)", {"family": "student-t"}, r"cannot tell 'sd\(1\|id\)', 'sd\(1\|name\)' apart"),
        ("count ~ (1|id) + (1|name)", {"family": "poisson"}, r"cannot tell 'sd\(1\|id\)', 'sd\(1\|name\)' apart"),
        ("y ~ (1|row)", {"hyperparameters": "integrate"}, r"cannot tell 'sigma', 'sd\(1\|row\)' apart"),
        ("yes ~ x + (1|row)", {}, r"cannot tell the response's own noise, 'sd\(1\|row\)' apart"),
        ("y ~ bym2(row, graph=ring)", {"graphs": RING}, r"cannot tell 'sigma', 'sd\(bym2\(row\)\)', 'phi"),
        ("y ~ ar1(step, group=half)", {}, r"cannot tell 'sigma', 'sd\(ar1\(step\)\)', 'rho"),
        ("y ~ (1|id) + s(x, id, bs='fs', k=4)", {}, r"cannot tell 'sd\(1\|id\)', 'lambda\(s\(x, id\), null 1\)' apart"),
        ("y ~ name + (1|id)", {}, r"say nothing of the variance of \(1\|id\)"),
        ("y ~ name + (1 + x|id)", {}, r"say nothing of 'sd\(1\|id\)', 'cor\(1,x\|id\)'"),
    ],
)
def test_confounded_variances_are_named_for_every_response(formula, options, message):
    for seed in range(4):
        with pytest.warns(nestla.NestlaWarning, match=message):
            nestla.fit(visits(seed), formula, **options)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ (1 + x|id)", {}),
        ("y ~ (1|id) + (1|home)", {}),
        ("y ~ (1|row)", {"weights": "w"}),
        ("y ~ (1|row)", {"priors": {"sigma": 0.5}}),
        ("y ~ ar1(row) + rw2(id)", {}),
        ("y ~ besag(row, graph=ring)", {"graphs": RING}),
        ("count ~ bym2(row, graph=ring)", {"family": "poisson", "graphs": RING}),
        ("count ~ (1|id) + (1|row)", {"family": "poisson"}),
    ],
)
def test_variances_that_the_design_separates_are_not_named(formula, options):
    for seed in range(4):
        notes = nestla.fit(visits(seed), formula, **options).summary().notes
        assert not [note for note in notes if "cannot tell" in note or "say nothing" in note]
