"""Map the relative risk of sudden infant death in North Carolina's counties."""

import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.collections import PolyCollection
from matplotlib.colors import LogNorm, Normalize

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
rows, rings = zip(*((row, ring) for row, county in enumerate(risk.county) for ring in outlines[county]), strict=True)
figure, panels = plt.subplots(2, figsize=(8, 6), layout="constrained")
maps = [
    ("Relative risk", risk["mean"], LogNorm(1 / 3, 3), [1 / 3, 0.5, 1, 2, 3]),
    ("Probability that the relative risk exceeds 1", risk.p_exceed, Normalize(0, 1), [0, 0.25, 0.5, 0.75, 1]),
]
for panel, (title, values, scale, ticks) in zip(panels, maps, strict=True):
    areas = PolyCollection(rings, array=values[list(rows)], cmap="RdBu_r", norm=scale, edgecolor="0.4", linewidth=0.3)
    panel.add_collection(areas)
    panel.autoscale()
    panel.set(title=title, aspect=1 / np.cos(np.radians(35.5)))
    panel.set_axis_off()
    figure.colorbar(areas, ticks=ticks, format="%.2g", shrink=0.8).minorticks_off()
figure.savefig("sids.png", dpi=130)
