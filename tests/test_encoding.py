"""The ONNX graph that converts table rows to features."""

from collections import Counter

import numpy as np
import pandas as pd
from helpers import create_frame, load_frame

from must_da import format1, preprocessing, tables
from must_da.config import Config
from must_da.data import load_dense
from must_da.encoding import RowEncoder
from must_da.tables import parse_all_rows


def encode_cells(problem, **columns):
    return load_dense(RowEncoder(problem.encoding)(parse_all_rows(pd.DataFrame(columns), problem.encoding["schema"])))


def test_a_number_gives_its_standardized_value_one_ramp_for_each_bin_and_a_missing_flag():
    problem = load_frame(create_frame(x=np.resize([0, 1, 3, 3, np.nan], 300)))
    signal = problem.encoding["schema"][0]["signals"][0]
    features = encode_cells(problem, x=[0, 2, np.nan])
    np.testing.assert_allclose(features[:2, 0], (np.array([0, 2]) - signal["mean"]) / signal["scale"], rtol=1e-6)
    np.testing.assert_allclose(features[:, 1:3] * 2**0.25, [[-1, -1], [1, 0], [0, 0]], atol=1e-6)
    assert features[:, 3].tolist() == [0, 0, 1]


def test_features_are_finite_and_depend_on_their_own_row_alone():
    problem = load_frame(create_frame(kind=np.resize(["abc", "3"], 300), day=pd.date_range("2024-01-01", periods=300)))
    cells = ["", "inf", "-inf", "1e999", "?", "3", "1e300", "abc", "-0.5", "2,5", "2024-05-06", "9999-12-31"]
    together = encode_cells(problem, x=cells, kind=cells, day=cells)
    alone = [encode_cells(problem, x=[cell], kind=[cell], day=[cell])[0] for cell in cells]
    assert np.abs(together).max() <= 10 and np.array_equal(together, alone)


def test_booleans_match_in_every_spelling_and_an_unseen_category_gives_zeros():
    problem = load_frame(create_frame(flag=np.resize(["True", "False"], 300)).drop(columns="x"))
    assert encode_cells(problem, flag=["TRUE", "1", "1.0", "no", "0", "maybe"]).tolist() == [[0, 1]] * 3 + [
        [1, 0]
    ] * 2 + [[0, 0]]


def test_a_column_of_many_categories_stays_sparse_and_bounded():
    problem = load_frame(create_frame(12_000, shop=[f"s{index // 6}" for index in range(12_000)]))
    features = RowEncoder(problem.encoding)(problem.target.x)
    assert features.shape[1] < tables.MAX_CATEGORIES + 20 and features.nnz < 20 * len(problem.target)


def test_a_bag_of_words_has_the_log_counts_of_words_and_pairs():
    texts = ["Very good, very GOOD!", "очень плохо", "很好 it’s"]
    problem = load_frame(create_frame(9, note=texts * 3).drop(columns="x"), text_column=("note",))
    problem = preprocessing.add_tokenizer(problem, Config())
    for text, features in zip(texts, encode_cells(problem, note=texts), strict=True):
        expected = np.log1p(sorted(Counter(format1.extract_terms(text)).values()))
        np.testing.assert_allclose(np.sort(features[features > 0]), expected / np.linalg.norm(expected), rtol=1e-5)
    assert not encode_cells(problem, note=[""]).any()
