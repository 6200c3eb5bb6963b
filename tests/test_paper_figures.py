"""The baselines learn, trials are reused, and the committed numbers draw."""

import sys
from pathlib import Path

import pytest
from helpers import create_image_problem, create_tiny_config, train_new_state

from must_da.data import compute_metric
from must_da.models import predict_outputs
from paper_figures import __main__ as figures
from paper_figures import baselines, datasets, score_tables, trials


@pytest.mark.parametrize("name", ["KD", "DANN", "SE", "FixMatch"])
def test_each_baseline_learns_with_the_shared_training_loop(name):
    problem, config = (
        create_image_problem(),
        create_tiny_config(steps=80, batch_size=16, backbone="cnn8", augment="photos"),
    )
    state = train_new_state(problem, config, method=baselines.create_method(name))
    network = state.student if name == "KD" else state.teacher
    assert compute_metric(predict_outputs(network, problem.test.x, problem), problem.test.y) > 0.9


def test_a_table_reuses_finished_trials_of_the_same_code_only(monkeypatch):
    loads = []
    monkeypatch.setattr(
        datasets, "load_problem", lambda data, config: loads.append(config.seed) or create_image_problem()
    )
    row = score_tables.create_row(seeds=2, steps=2, backbone="cnn4", image_size=16)
    table = score_tables.Table(("blue",), {"student": row, "teacher": row._replace(key="teacher")})
    first, repeated = (score_tables.measure_table(table, {}) for _ in range(2))
    assert loads == [0, 1] and first == repeated and "±" in score_tables.format_table(first)
    monkeypatch.setattr(trials, "compute_code_digest", lambda: "other code")
    score_tables.measure_table(table, {})
    assert loads == [0, 1, 0, 1]


def test_the_committed_numbers_redraw_and_are_the_docs_tables(monkeypatch, capsys):
    names = sorted(path.stem for path in figures.PUBLISHED_DIRECTORY.glob("*.json"))
    monkeypatch.setattr(sys, "argv", ["paper_figures", *names, "--redraw"])
    figures.main()
    docs = "".join(page.read_text("utf-8") for page in (figures.ROOT / "docs").glob("*.md"))
    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
    assert rows and [row for row in rows if row not in docs] == [] and Path("figures/figure2.png").exists()


def test_publishing_a_table_keeps_the_rest_of_its_page_unchanged():
    rest = "<!-- end -->\nText\n<!-- second -->\n<!-- end -->\n"
    Path("page.md").write_text("<!-- first -->\n" + rest)
    for table in ("| old |\n", "| new |\n"):
        figures.insert_table("first", table, Path())
        assert Path("page.md").read_text() == f"<!-- first -->\n\n{table}\n{rest}"
