"""What a user would otherwise write: scikit-learn's defaults, trained on the pooled sources."""

import pandas as pd
import torch
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer, OneHotEncoder, StandardScaler

from must_da.config import DataKind
from must_da.data import Problem, compute_metric, concatenate_domains
from must_da.defaults import resolve_config
from must_da.preprocessing import preprocess_problem

ALTERNATIVES = ("linear model", "gradient boosting", "mean")


def score_alternative(name: str, problem: Problem) -> float | None:
    """Score a model on the default encoder's features of photos and text, or on the columns of a table."""
    steps = []
    if problem.kind == DataKind.TABLE:
        numbers = make_pipeline(SimpleImputer(), StandardScaler()) if name == "linear model" else "passthrough"
        categories = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
        steps.append(
            make_column_transformer((numbers, make_column_selector(dtype_include="number")), remainder=categories)
        )
    elif name != "mean":
        if problem.kind == DataKind.PHOTOS:  # Without unit-length features, the linear model is much worse on PACS.
            steps.append(Normalizer())
        device = torch.device("cpu")
        problem = preprocess_problem(problem, resolve_config(problem, {}, device), device)[0]
    sources = concatenate_domains(problem.sources)
    x, test_x = (
        pd.DataFrame(inputs) if problem.kind == DataKind.TABLE else inputs for inputs in (sources.x, problem.test.x)
    )

    if problem.classes:
        classifier = (
            LogisticRegression(max_iter=1000)
            if name == "linear model"
            else HistGradientBoostingClassifier(random_state=0)
        )
        predictions = make_pipeline(*steps, classifier).fit(x, sources.y).predict_proba(test_x)
    else:
        regressors = {"linear model": Ridge(), "gradient boosting": HistGradientBoostingRegressor(random_state=0)}
        predictions = (
            make_pipeline(*steps, regressors.get(name, DummyRegressor())).fit(x, sources.y).predict(test_x)[:, None]
        )
    return compute_metric(predictions, problem.test.y)
