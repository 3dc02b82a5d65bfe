"""Map the relative risk of sudden infant death in North Carolina's counties."""

import json
from pathlib import Path

import pandas as pd

import nestla

HERE = Path(__file__).parent

counties = pd.read_csv(HERE / "counties.csv")
counties["expected"] = counties.births * counties.deaths.sum() / counties.births.sum()
model = nestla.fit(
    counties,
    "deaths ~ offset(log(expected)) + I(nonwhite_births / births) + bym2(county, graph=borders)",
    family="poisson",
    graphs={"borders": nestla.load_graph_file(HERE / "neighbours.json")},
    hyperparameters="integrate",
)
print(model.summary())

# With one death expected, the mean is the relative risk.
risk = model.predict(counties.assign(expected=1.0), interval=0.95, exceed=1, id_column="county")
print(risk.nlargest(5, "mean"))

outlines = json.loads((HERE / "outlines.json").read_text())
model.plot_map(counties.assign(expected=1.0), outlines, ["mean", "p_exceed"], exceed=1).savefig("sids.png", dpi=130)
