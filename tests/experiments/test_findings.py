"""A figure's table holds what is drawn, and a section's first figure the numbers it opens with."""

import json
import re

import numpy as np
import pandas as pd
import pytest

import interp
from experiments.findings import Number, draw_attention, draw_numbers
from experiments.presenting import percent, points
from experiments.report import built_in


def test_numbers_are_drawn_and_written_as_the_table_has_them():
    figure, table = draw_numbers(
        [
            Number("share", 0.63, percent, pd.Series({0: 0.6, 2: 0.66})),
            Number("not run", np.nan, percent),
            Number("lead", -0.128, points),
        ]
    )
    assert [[bar.get_width() for bar in axis.patches] for axis in figure.axes] == [[0.63], [-0.128]]
    written = [text.get_text() for axis in figure.axes for text in axis.texts]
    assert written == table["text"].tolist() == ["63%", "\N{MINUS SIGN}12.8 points"]
    assert table.loc[0, ["seed 0", "seed 2"]].tolist() == [0.6, 0.66]


def test_attention_is_listed_by_the_rows_and_columns_that_are_drawn():
    model = interp.load("six-task")
    batch = model.suite.sample(1, 6, task="reverse")
    maps = interp.attention_maps(model, batch)
    figure, table = draw_attention(maps)
    for head, axis in zip(maps.heads, figure.axes, strict=False):
        image, cells = np.asarray(axis.images[0].get_array()), table[table["head"] == head]
        listed = np.zeros(image.shape)
        listed[cells["step"], cells["column"]] = cells["attention"]
        np.testing.assert_allclose(listed, image, atol=1e-3)

    view = interp.view_attention(model, batch, order="output")
    cells = view.table.query("head == 'L1H0'")
    shown = np.array(view.props["attention"])[maps.heads.index("L1H0")]
    np.testing.assert_allclose(shown[cells["row"], cells["column"]], cells["attention"], atol=1e-4)
    assert (cells["column"] != cells["key"]).any()


def is_in(quoted, table):
    digits = re.match(r"[-+]?[\d.]+", quoted)[0]
    scale = 100 if quoted.endswith(("%", "points")) else 1
    gaps = (scale * table.select_dtypes("number") - float(digits)).abs()
    return (gaps <= 0.501 * 10 ** -len(digits.partition(".")[2])).any(axis=None)


# A threshold and chance, which no figure measures.
CONSTANTS = {("accuracy_by_length", "95%"), ("cross_decoding", "20%")}


@pytest.mark.slow
@pytest.mark.parametrize("name", [None, "six-task"])
def test_every_section_shows_its_numbers_and_links_each_figure_to_a_table(name, tmp_path):
    interp.write_report(built_in(name, None), name and interp.load(name), tmp_path)
    unseen, checked = [], 0
    for section in json.loads((tmp_path / "report.json").read_text())["sections"]:
        parts = [inner for part in section["parts"] for inner in (part, *part["parts"])]
        tables = [part["links"]["csv"] for part in parts if part["kind"] == "figure"]
        finding = "".join(part["content"] for part in parts if part["kind"] == "finding")
        finding = finding.replace("\N{MINUS SIGN}", "-")
        quoted = re.findall(r"[-+]?\d+(?:\.\d+)?(?:%| points)|[-+]?\d+\.\d+", finding)
        for number in quoted if tables else ():
            checked += 1
            if not is_in(number, pd.read_csv(tmp_path / tables[0])):
                unseen.append((section["name"], number))
    assert checked > 5
    assert set(unseen) <= CONSTANTS
