import numpy as np
import pandas as pd
import pytest
import shapely
from numpy.testing import assert_allclose

import nestla
from nestla import NestlaError
from nestla.terms.spatial.graph import read_graph

WINDOW = [(0, 0), (10, 0), (10, 5), (5, 5), (5, 10), (0, 10)]
PAIR = pd.DataFrame({"x": [1.0, 2], "y": [1.0, 2]})


def test_an_intensity_is_recovered(rng, tmp_path):
    def log_intensity(x, y):
        return 2 + 0.1 * x + np.sin(x) * np.cos(0.8 * y)

    x, y = rng.uniform(0, 10, (2, rng.poisson(100 * np.exp(4))))
    points = pd.DataFrame({"x": x, "y": y})[rng.uniform(size=x.size) < np.exp(log_intensity(x, y) - 4)]
    points = points.query("x < 5 or y < 5")
    model = nestla.fit_points(points, "~ x + matern(x, y)", window=WINDOW, cell=0.25)
    cells = model.cells
    found = nestla.load(model.save(tmp_path / "model.npz")).predict(cells[["x", "y"]])
    assert np.sqrt(np.mean((found.eta - log_intensity(cells.x, cells.y)) ** 2)) < 0.3
    assert_allclose([cells.cell_area.sum(), cells.points.sum()], [75, len(points)])
    assert_allclose(
        [found["mean"] @ cells.cell_area, model.simulate(cells, 100, seed=0).sum(axis=1).mean()], len(points), 0.1
    )


def test_each_habitat_has_its_count_over_its_area(rng):
    points = pd.DataFrame(rng.uniform(0, 5, (300, 2)), columns=["x", "y"])
    sites = pd.DataFrame({"x": [0, 3.7, 1], "y": [0, 3.7, 1], "habitat": ["wood", "field", None]})
    holed = [WINDOW, [(6, 1), (7, 1), (7, 2), (6, 2)]]
    model = nestla.fit_points(points, "~ habitat", window=holed, covariates=sites, coordinates=["x", "y"], cell=0.9)
    in_wood, area = np.sum(points.x + points.y < 3.7), 3.7**2 / 2
    found = model.predict(sites[:2], interval=0.95)
    assert_allclose(found["mean"], [in_wood / area, (300 - in_wood) / (74 - area)], rtol=0.01)
    assert_allclose(found.effective_se, np.array([in_wood, 300 - in_wood]) ** -0.5, rtol=0.01)


def test_areas_in_degrees_are_square_kilometres(rng):
    points = pd.DataFrame({"lon": rng.uniform(0, 20, 50), "lat": rng.uniform(50, 70, 50)})
    field = nestla.Matern("field", ["lon", "lat"], 1000.0, 0.1, 500.0, lonlat=True)
    cells = nestla.fit_points(points, "~ 1", window=shapely.box(0, 50, 20, 70), terms=field, cell=1).cells
    assert_allclose(cells.cell_area.sum(), 6371**2 * np.radians(20) * np.ptp(np.sin(np.radians([50, 70]))), rtol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"points": PAIR * 4}, r"within the window.*\(8, 8\) in row 1"),
        ({"points": PAIR.assign(x=[1, np.nan])}, "finite coordinates.*row 1"),
        ({"window": [(0, 0), (9, 9), (9, 0), (0, 9)]}, "not a valid polygon.*row"),
        ({"formula": "n ~ matern(x, y)"}, "no response"),
        ({"formula": "~ x"}, "needs two coordinates"),
        ({"formula": "~ z + matern(x, y)"}, "needs 'z' all over the window"),
        ({"formula": "~ z + s(x, y)", "covariates": PAIR.iloc[[0, 1, 0]].assign(z=1)}, "Row 2 of the covariates"),
        ({"family": "gamma"}, "cannot use 'family'"),
        ({"terms": "s(x)"}, "terms must be effects"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises(NestlaError, match=message):
        nestla.fit_points(**{"points": PAIR, "formula": "~ matern(x, y)", "window": WINDOW} | changes)


def test_shapes_that_share_a_point_are_neighbours():
    corners = {"a": (0, 0), "b": (1, 0.5), "c": (-1, -1), "island": (5, 5)}
    frame = pd.DataFrame({"geometry": [shapely.box(x, y, x + 1, y + 1) for x, y in corners.values()]}, list(corners))
    assert read_graph(frame) == read_graph({"a": ["b", "c"], "b": ["a"], "c": ["a"], "island": []})
    frame.loc["c", "geometry"] = shapely.Polygon([(0, 0), (1, 1), (1, 0), (0, 2)])
    with pytest.raises(NestlaError, match="'c', in row 2 of the graph, is not a valid polygon"):
        read_graph(frame)
