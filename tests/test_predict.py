"""The predict.py command."""

import io

import numpy as np
import pandas as pd
import pytest
from helpers import create_frame, write_table

import must
from must_da import export, table_files
from must_da.data import Domain
from must_da.predict import escape_spreadsheet_formula


@pytest.mark.parametrize("cell", ["=1+1", "+cmd", "-2+3", "@SUM(A1)", "\t=1", " =1"])
def test_text_cannot_become_a_formula(cell):
    assert escape_spreadsheet_formula(cell) == "'" + cell


@pytest.mark.parametrize("cell", ["-1", "+1", "-0.5", "1e-3", "a=b"])
def test_numbers_and_plain_text_stay(cell):
    assert escape_spreadsheet_formula(cell) == cell


@pytest.fixture(scope="module")
def table_model(tmp_path_factory):
    frame = create_frame(day=np.resize(["03/04/2024", "03/24/2024"], 300))
    domains = [Domain(site, part[["x", "day"]], part["label"]) for site, part in frame.groupby("site")]
    path = tmp_path_factory.mktemp("model") / "model.onnx"
    export.export(must.fit(domains[:2], domains[2], recipe="source-only").model, path)
    return path


def test_probabilities_and_an_id_column(run_cli, table_model):
    write_table("t.csv", [["key", "x", "day"], ["=a", "2", ""], ["007", "-2", ""]])
    output = run_cli("predict", table_model, "t.csv", "--probabilities", "--id-column", "key").out
    table = pd.read_csv(io.StringIO(output))
    assert table["input"].tolist() == ["'=a", "007"] and table["prediction"].tolist() == ["yes", "no"]
    assert table["confidence"].tolist() == [table["probability_yes"][0], table["probability_no"][1]]


def test_chunks_do_not_change_the_output_and_a_contradictory_row_is_named(run_cli, table_model, monkeypatch, capsys):
    frame = create_frame(500, day="03/04/2024")
    frame.to_csv("t.csv", index=False)
    expected = run_cli("predict", table_model, "t.csv").out.splitlines()
    frame.loc[449, "day"] = "13/04/2024"
    frame.to_csv("t.csv", index=False)
    monkeypatch.setattr(table_files, "CHUNK_CELLS", 1)
    with pytest.raises(SystemExit, match="1"):
        run_cli("predict", table_model, "t.csv")
    captured = capsys.readouterr()
    assert captured.out.splitlines() == expected[:450] + expected[451:] and "row 450: 13/04/2024" in captured.err


def test_a_table_without_rows_gets_one_line(run_cli, table_model):
    assert "no images or rows" in run_cli("predict", table_model, write_table("t.csv", [["x", "day"]]), fails=True)
