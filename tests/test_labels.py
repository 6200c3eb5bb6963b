"""Labels as users write them."""

import numpy as np
import pytest
from helpers import create_frame, load_file, load_frame

from must_da.console import UserError
from must_da.data import compute_metric


def test_na_is_a_class_beside_codes_and_otherwise_named_as_missing(capsys):
    frame = create_frame(label=np.resize(["EU", "NA", "APAC", "EU"], 300))
    frame.loc[frame["site"] == "t", "label"] = "unknown"
    assert load_frame(frame).classes == ["APAC", "EU", "NA"]
    frame = create_frame(label=np.resize(["yes", "NA", "no", "no"], 300))
    assert load_frame(frame).classes == ["no", "yes"]
    assert "'NA' (75 rows)" in capsys.readouterr().err
    assert load_frame(frame, exact_labels=True).classes == ["NA", "no", "yes"]


def test_a_merge_of_spellings_is_announced_and_can_be_disabled(capsys):
    frame = create_frame(label=np.resize(["a", "A", "b", "a"], 300))
    assert load_frame(frame).classes == ["a", "b"]
    assert "A, a into a; --exact-labels" in capsys.readouterr().err
    assert load_frame(frame, exact_labels=True).classes == ["A", "a", "b"]


def test_target_labels_that_match_no_class_are_named_and_not_scored(capsys):
    frame = create_frame()
    frame.loc[frame["site"] == "t", "label"] = "unknown"
    assert compute_metric(np.ones((100, 2)), load_frame(frame).test.y) is None
    assert "'unknown'" in capsys.readouterr().err


@pytest.mark.parametrize("decimal", [".", ","])
def test_measurements_as_labels_need_a_regression(decimal):
    create_frame(label=np.arange(300) / 4).to_csv("t.csv", sep=";", decimal=decimal, index=False)
    with pytest.raises(UserError, match="--task regression"):
        load_file("t.csv")
    assert load_file("t.csv", task="regression").test.y[:2].tolist() == [0.5, 1.25]
