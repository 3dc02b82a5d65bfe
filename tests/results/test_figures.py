import base64
import io
import re
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose
from support import GRAPHS, simulated

import nestla
from nestla import LGM, RW1, Fixed, Gaussian, NestlaError
from nestla.app.runs.report import report_html

SQUARES = {h: [(h, 0), (h + 1, 0), (h + 1, 1), (h, 1)] for h in range(7)}


@pytest.fixture(autouse=True)
def closing():
    yield
    pyplot.close("all")


def titles(figure):
    figure.savefig(io.BytesIO(), format="svg")
    return [axes.get_title().removesuffix(", shrunk to zero") for axes in figure.axes]


def test_a_curve_shows_the_numbers_of_its_table_and_a_rug():
    data = simulated()
    model = nestla.fit(data, "y ~ s(x)")
    table, [axes] = model.term_effects("s(x)", simultaneous=True), model.plot(simultaneous=True).axes
    _, curve, rug = axes.lines
    assert_allclose(curve.get_xydata(), table[["x", "estimate"]])
    assert set(axes.collections[0].get_paths()[0].vertices[:, 1]) == {*table.ci_lower, *table.ci_upper}
    assert set(rug.get_xdata()) == set(data.x)


@pytest.mark.filterwarnings("ignore::nestla.NestlaWarning")
@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ("f + z + s(x, by=f) + (1|g)", ["s(x):f", "(1|g)", "f", "z"]),
        ("(1 + z|h) + s(x, z)", ["(1+z|h), effect = Intercept", "(1+z|h), effect = z", "s(x, z)"]),
        ("te(x, z, by=f, k=3)", [*(f"te(x, z):f, f = {level}" for level in "abc"), "f"]),
        ("rw1(day) + s(day) + ar1(t, group=g)", ["rw1(day)", "s(day)", "ar1(t)"]),
        ("midas(x, z, w) + rw1(f) + spacetime(h, t, interaction=I)", ["midas(x, z, w)", "rw1(f)", "spacetime(h, t)"]),
    ],
)
def test_each_term_gets_its_panels(terms, expected, tmp_path):
    data = simulated().assign(day=lambda d: pd.Timestamp("2024-01-01") + pd.to_timedelta(d.t, "D"))
    model = nestla.load(nestla.fit(data, f"y ~ {terms}").save(tmp_path / "model"))
    assert titles(model.plot(data=data)) == expected


def test_further_predictors_and_chosen_terms_are_shown():
    model = nestla.fit(simulated(), "y ~ s(x) + f", noise_formula="s(z)")
    assert titles(model.plot()) == ["s(x)", "scale:s(z)", "f"]
    assert [axes.get_ylabel() for axes in model.plot().axes[:2]] == ["Effect on mean", "Effect on log sigma"]
    assert titles(model.plot(["f", "scale:s(z)"])) == ["f", "scale:s(z)"]
    assert titles(nestla.fit(simulated("ordinal"), "y ~ x + f", family="ordinal").plot()) == ["x", "f"]
    assert len(titles(model.check().plot())) == 3


@pytest.mark.parametrize("term", ["besag(h, graph=H)", "(1|h)"])
def test_a_map_colours_each_outline_by_its_area(term):
    model = nestla.fit(simulated(), f"y ~ {term}", graphs=GRAPHS)
    features = [{"id": str(h), "geometry": {"type": "Polygon", "coordinates": [ring]}} for h, ring in SQUARES.items()]
    for geometry in (pd.Series(SQUARES)[::-1], {"type": "FeatureCollection", "features": features}):
        [shapes] = model.plot(geometry=geometry).axes[0].collections
        areas = [int(path.vertices[0, 0]) for path in shapes.get_paths()]
        assert_allclose(shapes.get_array(), model.term_effects(term).estimate[areas])
    for geometry, message in (({"a": SQUARES[0]}, "No term has the areas"), ({0: [1, 2]}, "polygon"), ([], "mapping")):
        with pytest.raises(NestlaError, match=message):
            model.plot(geometry=geometry)


def test_areas_in_time_get_a_few_maps():
    model = nestla.fit(simulated(), "y ~ besag(h, graph=H, group=t, over=ar1)", graphs=GRAPHS)
    assert titles(model.plot(geometry=SQUARES)) == [f"besag(h), t = {t}" for t in (0, 5, 10, 14, 19, 24)]


def pictures(page):
    drawings = (base64.b64decode(text) for text in re.findall(r'base64,([^"]+)', page))
    return [" ".join(ElementTree.fromstring(drawing).itertext()) for drawing in drawings]


def test_the_report_stands_alone_and_keeps_names_as_text():
    levels, column = {"a": "$\\bad$", "b": "_low", "c": "<script>\x01東"}, "$x^$ <b>"
    data = simulated().replace({"f": levels}).rename(columns={"x": column})
    model = nestla.fit(data, f"y ~ s(`{column}`, by=f)")
    page, tags, parser = report_html(model, model.summary()), [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(page)
    assert not {"script", "b", "link"} & {tag for tag, _ in tags}
    assert [attributes["src"][:5] for _, attributes in tags if "src" in attributes] == ["data:"] * 2
    terms, checks = pictures(page)
    assert [terms.count(text) for text in ("$\\bad$", "_low", "<script> 東", column)] == [2, 2, 2, 2]
    assert "Quantile residual" in checks and "Smooth terms" in page and "Distance from normal" in page
    assert page == report_html(model, model.summary())


def test_a_report_says_what_it_cannot_show(wave, monkeypatch):
    model = nestla.fit(wave[:3], "y ~ 1")
    page = report_html(model, model.summary())
    assert "no terms to plot" in page and "needs 5 rows" in page

    result = LGM("y", Gaussian(0.5), Fixed("1") + RW1("trend", "t")).fit(wave.assign(t=np.arange(60)))
    assert "trend" in pictures(report_html(result, result.summary()))[0]
    for module in ("matplotlib", "matplotlib.pyplot"):
        monkeypatch.setitem(sys.modules, module, None)
    page = report_html(result, result.summary())
    assert "[plot]" in page and "Distance from normal" in page and not pictures(page)
    with pytest.raises(NestlaError, match="plot"):
        result.plot()


def test_a_map_of_areas_shows_their_predictions():
    model = nestla.fit(simulated("poisson"), "y ~ offset(log(w)) + besag(h, graph=H)", graphs=GRAPHS)
    areas = pd.DataFrame({"h": range(7), "w": 1})
    figure, expected = (
        model.plot_map(areas[::-1], SQUARES, ["mean", "se", "p_exceed"], exceed=2),
        ["mean", "effective_se", "p_exceed"],
    )
    shown = [axes.collections[0].get_array() for axes in figure.axes]
    assert_allclose(shown, model.predict(areas, interval=0.95, exceed=2)[expected].T)
    with pytest.raises(NestlaError, match="one row for each area, but row 1"):
        model.plot_map(areas.assign(h=3), SQUARES)


def test_a_field_across_the_date_line_is_drawn_whole(rng):
    data = pd.DataFrame({"east": rng.uniform(175.1, 185.1, 200), "lat": rng.uniform(-20, -10, 200)})
    data = data.assign(lon=(data.east + 180) % 360 - 180, y=rng.normal(np.sin(data.east / 2), 0.2))
    model = nestla.fit(data, "y ~ matern(lon, lat, lonlat=true, mesh=200)")
    assert model.term_effects("matern(lon, lat)").lon.abs().between(174.9, 180).all()
    for figure in (model.plot(), model.plot_map(data)):
        figure.savefig(io.BytesIO(), format="svg")
        axes = figure.axes[0]
        assert_allclose(axes.get_xlim(), [175, 185], atol=1)
        boxes = [label.get_window_extent() for label in axes.get_xticklabels()]
        assert "180°" in [label.get_text() for label in axes.get_xticklabels()]
        assert not any(map(type(boxes[0]).overlaps, boxes, boxes[1:]))
    assert_allclose(axes.images[0].get_array().max(), model.predict(data)["mean"].max())
