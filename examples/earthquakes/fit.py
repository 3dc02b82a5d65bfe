"""Map where earthquakes happen near Fiji, and how deep they are."""

from pathlib import Path

import numpy as np
import pandas as pd
import shapely

import nestla

quakes = pd.read_csv(Path(__file__).parent / "quakes.csv")
grid = pd.DataFrame(np.mgrid[165:190:0.2, -40:-10:0.2].reshape(2, -1).T, columns=["long", "lat"])

depth = nestla.fit(quakes, "depth ~ matern(long, lat, lonlat=true)", family="gaussian")
print(depth.summary())
near_quakes = shapely.multipoints(quakes[["long", "lat"]]).buffer(1)
depth.plot_map(grid, near_quakes, ["mean", "se", "p_exceed"], exceed=300).savefig("depth.png", dpi=130)

rate = nestla.fit_points(quakes, "~ matern(long, lat, lonlat=true)", window=shapely.box(165, -40, 190, -10))
print(rate.summary())
rate.plot_map(rate.cells, show=["eta", "se"]).savefig("rate.png", dpi=130)
