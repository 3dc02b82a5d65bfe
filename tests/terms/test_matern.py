import numpy as np
import pandas as pd
import pytest
from dense import assert_has_prior
from numpy.testing import assert_allclose
from scipy.spatial import Delaunay
from scipy.special import kv

import nestla
from nestla import LGM, CompilationError, DataContractError, Fixed, Gaussian, Matern, NestlaWarning
from nestla.data.table import Table
from nestla.numerics.linalg import ordering
from nestla.terms.spatial.triangulation import bisected, covering


@pytest.fixture(scope="module")
def places():
    i = np.arange(60)
    u, v = i * 0.618034 % 1, i * 0.754878 % 1
    return pd.DataFrame({"u": u, "v": v, "y": np.sin(4 * u) + np.cos(3 * v) + 0.1 * np.sin(i * i)})


@pytest.fixture(scope="module")
def model(places):
    return nestla.fit(places, "y ~ matern(u, v)")


@pytest.mark.parametrize("size", [12, 90])
def test_a_given_mesh_has_the_finite_element_prior(rng, size):
    vertices = rng.uniform(size=(size, 2))
    mesh, mass, stiffness = Delaunay(vertices), np.zeros(size), np.zeros((size, size))
    for triangle in mesh.simplices:
        opposite = np.roll(vertices[triangle], 1, axis=0) - np.roll(vertices[triangle], -1, axis=0)
        area = abs(np.linalg.det(opposite[:2])) / 2
        mass[triangle] += area / 3
        stiffness[np.ix_(triangle, triangle)] += opposite @ opposite.T / (4 * area)
    kappa = 8**0.5 / 0.1
    root = np.linalg.inv(np.diag(kappa**2 * mass) + stiffness)
    design = np.zeros((30, size))
    np.put_along_axis(design, rng.choice(mesh.simplices, 30), rng.dirichlet(np.ones(3), 30), axis=1)
    design = np.vstack([design, np.eye(size)])
    effect = Matern("e", ["u", "v"], 0.1, 0.5, (vertices, mesh.simplices))
    frame = pd.DataFrame(design @ vertices, columns=["u", "v"])
    assert_has_prior(effect, frame, 4 * np.pi * kappa**2 * 0.5**2 * root * mass @ root, design)


@pytest.mark.parametrize(("coordinates", "mesh", "error"), [("u", 0.002, 1e-3), (("u", "v"), 0.015, 0.03)])
def test_a_fine_mesh_has_the_matern_covariance(coordinates, mesh, error):
    frame = pd.DataFrame({"u": [0, 0.05, 0.2, 0.5], "v": [0, 0.1, 0.2, 0.5], "y": [1.0, 0, 0, 0]})
    result = LGM("y", Gaussian(1e3), Matern("e", coordinates, 0.3, 1.0, mesh)).fit(frame)
    nu = 1.5 if coordinates == "u" else 1
    apart = (8 * nu) ** 0.5 / 0.3 * (frame.u if nu > 1 else np.hypot(frame.u, frame.v)).to_numpy().clip(1e-9)
    expected = (1 + apart) * np.exp(-apart) if nu > 1 else apart * kv(1, apart)
    assert_allclose(result.predictive_mean * 1e6, expected, atol=error)
    assert_allclose(result.predictive_variance, 1, atol=error)


def test_points_are_located_or_found_to_be_outside(rng):
    box = np.array([[-1.0, -2], [2, 2]])
    mesh = bisected(covering(box, 0.1), lambda points: 0.05 + 0.3 * np.hypot(*points.T), 10 * box)
    points = np.vstack([rng.uniform(-4, 4, (2000, 2)), mesh.vertices])
    cells, weights = mesh.locate(points)
    inside = ((points >= mesh.vertices.min(axis=0)) & (points <= mesh.vertices.max(axis=0))).all(axis=1)
    assert_allclose(weights.sum(axis=1), inside)
    assert_allclose(
        np.einsum("pi,pik->pk", weights, mesh.vertices[mesh.cells[cells]])[inside], points[inside], atol=1e-12
    )


def test_halving_the_default_mesh_moves_no_prediction(places, model, rng):
    sigma, sd, reach = model.hyperparameters.values()
    edge = float(" ".join(model.summary().notes).split("up to ")[1].split()[0])
    new = pd.concat([places, pd.DataFrame(rng.uniform(size=(200, 2)), columns=["u", "v"])])
    finer = LGM("y", Gaussian(sigma), Fixed("1") + Matern("e", ["u", "v"], reach, sd, edge / 2)).fit(places)
    predicted = model.predict(new, interval=0.9)
    assert (np.abs(predicted.eta - finer.predict(new).predictive_mean) < 0.1 * predicted.effective_se).all()


def test_the_units_and_origin_of_the_coordinates_do_not_matter(places, model):
    moved = places.assign(u=places.u * 1e5 + 5e5, v=places.v * 1e5 + 5e6)
    other = nestla.fit(moved, "y ~ matern(u, v)")
    assert_allclose(other.predict(moved).eta, model.predict(places).eta, atol=1e-4)
    name = "range(matern(u, v))"
    assert_allclose(other.hyperparameters[name], 1e5 * model.hyperparameters[name], rtol=1e-3)


def test_beyond_the_mesh_the_field_has_its_prior(model):
    _, sd, reach = model.hyperparameters.values()
    far, fixed = pd.DataFrame({"u": [500, 500, 500 + reach], "v": 500.0}), model.latent_marginals("fixed")
    with pytest.warns(NestlaWarning, match=r"misses 3 rows .* to .* in 'u'"):
        predicted = model.predict(far, interval=0.9)
    assert_allclose(predicted.eta, fixed.mean[0])
    assert_allclose(predicted.effective_se**2, fixed.variance[0] + sd**2)
    [(_, (loadings, root))] = model._fit.structure.new_level_covariances(Table.read(far, "uv"), model._fit.theta)
    assert_allclose((loadings @ root @ root.T @ loadings.T).toarray()[0] / sd**2, [1, 1, 0.1397], atol=1e-4)


def test_degrees_become_kilometres_across_the_date_line(places):
    km = 6371.0088 * np.pi / 180
    degrees = places.assign(u=(places.u / 50 + 359.99) % 360 - 180, v=60 + places.v / 100)
    flat = places.assign(u=places.u * km / 100, v=places.v * km / 100)
    fits = [
        LGM("y", Gaussian(0.3), Matern("e", ["u", "v"], 0.8, 1.0, 0.04, lonlat)).fit(frame).predictive_mean
        for frame, lonlat in ((degrees, True), (flat, False))
    ]
    assert_allclose(*fits, atol=2e-3)
    with pytest.raises(DataContractError, match="'u' must be a latitude"):
        nestla.fit(degrees, "y ~ matern(v, u, lonlat=true)")


def test_the_cap_on_a_default_mesh_is_reported(places):
    result = LGM("y", Gaussian(), Matern("e", "u", 1e-4, 1.0)).fit(places)
    assert "cap on a default mesh" in result.summary().notes[-1]


TRIANGLE = np.array([[0, 0], [1, 0], [0, 1.0]])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"coordinates": list("uvw")}, "one or two"),
        ({"coordinates": "u", "lonlat": True}, "a longitude and a latitude"),
        ({"range": 0}, "range"),
        ({"mesh": "fine"}, "pair of vertices"),
        ({"mesh": (TRIANGLE, [[1, 2, 3]])}, "from 0"),
        ({"mesh": (TRIANGLE, [[0, 1]])}, "3 whole numbers"),
        ({"mesh": (TRIANGLE[:, 0], [[0, 1, 2]])}, "2 coordinates"),
        ({"mesh": (TRIANGLE * [1, 0], [[0, 1, 2]])}, "no area"),
    ],
)
def test_arguments_are_checked(arguments, message):
    with pytest.raises(ValueError, match=message):
        Matern("e", **{"coordinates": ["u", "v"]} | arguments)


def test_the_data_must_vary_and_lie_within_a_given_mesh(places):
    with pytest.raises(CompilationError, match="must cover the data"):
        LGM("y", Gaussian(), Matern("e", ["u", "v"], mesh=(TRIANGLE, [[0, 1, 2]]))).fit(places)
    with pytest.raises(CompilationError, match="distinct places"):
        nestla.fit(places.assign(u=1.0), "y ~ matern(u)")


def test_a_field_alone_is_ordered_without_a_search_and_agrees_with_one(places, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(ordering, "_searched", None)
        cut = nestla.fit(places, "y ~ matern(u, v)")
    monkeypatch.setattr(ordering, "straight_dissection", lambda graph, _: ordering.minimum_degree(graph))
    assert_allclose(nestla.fit(places, "y ~ matern(u, v)").predict(places).eta, cut.predict(places).eta, atol=1e-6)


def test_groups_that_a_design_cannot_tell_apart_are_named_beside_a_refined_mesh(rng):
    x, g = rng.random(1500), np.arange(1500) % 10
    table = {"x": x, "g": g, "h": 9 - g, "y": rng.normal(np.sin(200 * x) + np.cos(g), 0.2)}
    with pytest.warns(NestlaWarning, match=r"cannot tell 'sd\(1\|g\)', 'sd\(1\|h\)' apart"):
        model = nestla.fit(table, "y ~ matern(x) + (1|g) + (1|h)")
    assert (model.trace.kind == "fit").sum() > 1
