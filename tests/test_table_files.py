"""Table files as people save them."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import (
    CPU,
    TABLE_FLAGS,
    create_frame,
    generate_table_rows,
    get_column_types,
    load_file,
    load_frame,
    write_table,
)

from must_da import runs, table_files
from must_da.config import Config
from must_da.console import UserError
from must_da.preprocessing import preprocess_problem


def load_rows(rows, **saving):
    return load_file(write_table("t.csv", rows, **saving), label_column="sick", target="NA")


ROWS = generate_table_rows()
SAVED_AS = {
    "semicolons and decimal commas": ([[cell.replace(".", ",") for cell in row] for row in ROWS], {"separator": ";"}),
    "tabs": (ROWS, {"separator": "\t"}),
    "byte-order mark": (ROWS, {"encoding": "utf-8-sig"}),
    "windows": (ROWS, {"encoding": "cp1252"}),
    "utf-16": (ROWS, {"encoding": "utf-16", "separator": "\t"}),
    "blank rows": ([ROWS[0], [], *ROWS[1:9], [""] * 5, *ROWS[9:], [""] * 5], {}),
    "title": ([["Patients, by site"], [], *ROWS], {}),
    "another column order": ([row[::-1] for row in ROWS], {}),
    "a row of totals": ([*ROWS, ["Total", "301.5", "", "", ""]], {}),
    "spaces": (ROWS, {"separator": ", "}),
    "joined files": ([*ROWS[:50], ROWS[0], *ROWS[50:]], {}),
    "label spellings": ([ROWS[0], [*ROWS[1][:4], ROWS[1][4].title() + " "], *ROWS[2:]], {}),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_a_file_as_people_save_it_gives_the_clean_files_result(name):
    rows, saving = SAVED_AS[name]
    problems = [
        preprocess_problem(problem, Config(), CPU)[0] for problem in (load_rows(rows, **saving), load_rows(ROWS))
    ]
    actual, expected = (runs.compute_fingerprint(replace(problem, encoding={})) for problem in problems)
    assert actual == expected


@pytest.mark.parametrize("labels", [("01", "02"), ("0", "1"), ("-1", "+1"), ("None", "Severe")])
def test_names_survive_as_typed_beside_blanks(labels):
    rows = [ROWS[0], *([*row[:4], "" if i % 7 == 0 else labels[row[4] == "yes"]] for i, row in enumerate(ROWS[1:]))]
    problem = load_rows(rows)
    assert set(problem.classes) == set(labels) and problem.target.name == "NA"
    assert len(problem.target) == 50 and sum(map(len, problem.sources)) < 100


def test_mistakes_get_one_line_that_lists_the_choices(run_cli):
    table = write_table("t.csv", ROWS)
    assert "a, b, NA" in run_cli("must", table, *TABLE_FLAGS, "--target", "c", fails=True)
    assert "site, size, colour" in run_cli("must", table, *TABLE_FLAGS, "--label-column", "ill", fails=True)
    assert "--domain-column" in run_cli("must", table, "--target", "a", fails=True)
    assert "--task regression" in run_cli("must", table, *TABLE_FLAGS, "--label-column", "size", fails=True)
    assert "--steps" in run_cli("must", table, *TABLE_FLAGS, "--steps", 0, fails=True)
    assert "svhn" in run_cli("must", "--target", "svnh", fails=True)
    Path("empty.csv").touch()
    assert "empty" in run_cli("must", "empty.csv", *TABLE_FLAGS, fails=True)
    assert "line 4" in run_cli("must", write_table("t.csv", [*ROWS[:3], ROWS[3] * 2]), *TABLE_FLAGS, fails=True)


WRITERS = {
    "t.xlsx": lambda frame, path: frame.to_excel(path, index=False, startrow=2),
    "t.parquet": lambda frame, path: frame.to_parquet(path),
    "t.csv.gz": lambda frame, path: frame.to_csv(path, index=False),
    "t.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True, date_format="iso"),
}


@pytest.mark.parametrize("path", WRITERS)
def test_each_format_gives_the_result_of_csv(path):
    frame = create_frame(90, day=pd.date_range("2024-01-01", periods=90), flag=np.arange(90) % 4 == 0)
    frame.loc[3, "x"] = np.nan
    WRITERS[path](frame, path)
    actual, expected = load_file(path), load_frame(frame)
    pd.testing.assert_frame_equal(pd.DataFrame(actual.target.x), pd.DataFrame(expected.target.x))
    assert actual.test.y.tolist() == expected.test.y.tolist()


def test_a_directory_has_one_table_for_each_domain():
    frame = create_frame()
    Path("sites").mkdir()
    parts = {site: part.drop(columns="site") for site, part in frame.groupby("site")}
    parts["a"].to_csv("sites/a.csv", index=False)
    parts["b"].rename(columns=str.upper).to_csv("sites/b.csv", index=False, sep=";", decimal=",")
    parts["t"].drop(columns="label").to_parquet("sites/t.parquet")
    problem = load_file("sites", domain_column="")
    assert {domain.name: domain.x["x"].tolist() for domain in (*problem.sources, problem.target)} == {
        site: part["x"].tolist() for site, part in parts.items()
    }


@pytest.mark.parametrize(
    "encoding, classes",
    [
        ("cp1252", ["bénin", "sévère"]),
        ("cp1250", ["ciężki", "łagodny"]),
        ("cp1251", ["плохо", "хорошо"]),
        ("shift_jis", ["悪い商品です", "良い商品です"]),
    ],
)
def test_a_legacy_encoding_is_detected_and_announced(capsys, encoding, classes):
    create_frame(90, label=np.resize(classes, 90)).to_csv("t.csv", index=False, encoding=encoding)
    assert load_file("t.csv").classes == classes
    assert "--encoding" in capsys.readouterr().err
    assert load_file("t.csv", encoding=encoding).classes == classes


@pytest.mark.parametrize("separator", ["\t", ","])
@pytest.mark.parametrize("closing_cell", ["fine", 'a 5" screen', 'size 5"'])
def test_an_unclosed_quote_is_refused_by_line(separator, closing_cell):
    rows = [["site", "label", "note"], *(["abt"[i % 3], ("no", "yes")[i % 2], "fine"] for i in range(60))]
    rows[10][2], rows[40][2] = '"broken', closing_cell
    with pytest.raises(UserError, match="line 11"):
        load_file(write_table("t.csv", rows, separator), text_column=("note",))


@pytest.mark.parametrize("columns", [["weight\n(kg)", "site", "label"], ["site", "weight\n(kg)", "label"]])
def test_a_header_cell_may_span_lines(columns):
    assert get_column_types(load_frame(create_frame().rename(columns={"x": "weight\n(kg)"})[columns])) == {
        "weight (kg)": "number"
    }


def test_too_many_columns_are_refused_at_the_header(monkeypatch):
    monkeypatch.setattr(table_files, "MAX_COLUMNS", 2)
    with pytest.raises(UserError, match="3 columns"):
        load_frame(create_frame())
