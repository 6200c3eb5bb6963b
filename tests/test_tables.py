"""Inference of a table's schema."""

import numpy as np
import pandas as pd
import pytest
from helpers import create_frame, get_column_types, load_frame

RNG = np.random.default_rng(0)
IDENTIFIERS = {
    "No": np.arange(300),
    "patient": 10_000 + RNG.permutation(300),
    "with a duplicate": np.r_[5_000_000 + RNG.permutation(299), 5_000_001],
    "multiples of ten": 10 * RNG.permutation(300),
    "irregular": RNG.integers(1, 6, 300).cumsum(),
    "one block for each site": np.resize([1, 2, 3], 300) * 10**7 + RNG.integers(10**6, size=300),
    "customer_id": RNG.integers(10**9, size=300),
    "name": [f"p{index}" for index in range(300)],
}
MEASUREMENTS = {
    "weight": RNG.random(300),
    "price": RNG.lognormal(12, 0.5, 300).astype(int),
    "logged": 1_700_000_000 + 3600 * np.arange(300),
    "visits": RNG.integers(50, size=300),
}


@pytest.mark.parametrize("name", IDENTIFIERS)
def test_an_identifier_is_ignored_and_named(capsys, name):
    assert get_column_types(load_frame(create_frame(**{name: IDENTIFIERS[name]}))) == {"x": "number"}
    assert f"Ignored columns: {name}" in capsys.readouterr().err


@pytest.mark.parametrize("name", MEASUREMENTS)
def test_a_measurement_is_a_feature_even_if_unique(name):
    assert get_column_types(load_frame(create_frame(**{name: MEASUREMENTS[name]})))[name] == "number"


def test_a_column_that_the_target_lacks_or_spells_differently_is_ignored(capsys):
    frame = create_frame(sex=np.resize(["M", "F"], 300), dose=RNG.random(300), same="x")
    frame.loc[frame["site"] == "t", "dose"] = np.nan
    frame.loc[frame["site"] == "t", "sex"] = np.resize(["male", "female"], 100)
    assert get_column_types(load_frame(frame)) == {"x": "number"}
    log = capsys.readouterr().err
    assert "dose (empty in the target)" in log and "female" in log and "same (constant)" in log and "x (number)" in log


def test_numbers_stay_numbers_beside_frequent_markers_and_codes_stay_categories():
    frame = create_frame(grade=np.resize(["1", "2", "A", "B", "C"], 300))
    frame["x"] = frame["x"].astype(object).mask(np.arange(300) % 4 == 0, "n.d.")
    assert get_column_types(load_frame(frame)) == {"grade": "category", "x": "number"}


def test_one_outlier_does_not_change_the_scale():
    frame = create_frame()
    frame.loc[0, "x"] = 99_999
    signal = load_frame(frame).encoding["schema"][0]["signals"][0]
    assert signal["scale"] == pytest.approx(1, abs=0.15) and signal["edges"][-1] < 5


@pytest.mark.parametrize("target_offset_days, has_absolute_time", [(0, True), (3000, False)])
def test_the_absolute_time_is_a_feature_only_if_the_target_shares_the_period(target_offset_days, has_absolute_time):
    days = 4 * np.arange(300) + np.resize([0, 0, target_offset_days], 300)
    spec = load_frame(create_frame(day=pd.to_datetime(days, unit="D"))).encoding["schema"][0]
    assert any(signal["period"] == 0 for signal in spec["signals"]) == has_absolute_time
