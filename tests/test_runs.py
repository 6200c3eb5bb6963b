"""Run directories: validation, resuming, and their state after a kill or a full disk."""

import errno
import itertools
import os
import shutil
from pathlib import Path

import pytest
import torch
from helpers import (
    QUICK_FLAGS,
    ROOT,
    TABLE_FLAGS,
    generate_table_rows,
    has_same_weights,
    write_image_directories,
    write_table,
)

import must
from must_da import monitor, runs
from must_da.console import UserError
from must_da.files import write_atomically

IMAGES = ("images", "--target", "night", "--backbone", "cnn4", "--image-size", 16, "--threshold", 0.3, *QUICK_FLAGS)


def interrupt_training(run_cli, monkeypatch, after, *arguments):
    """Ctrl-C in the middle of a step, with a checkpoint after each one before it."""
    count, update = itertools.count(), must.update

    def update_then_interrupt(state, losses):
        update(state, losses)
        if next(count) == after:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(must, "update", update_then_interrupt)
        patch.setattr(monitor, "CHECKPOINT_INTERVAL_SECONDS", 0)
        patch.setattr(monitor, "MIN_TRAIN_TO_SAVE_RATIO", 0)
        run_cli("must", *arguments)


@pytest.mark.parametrize("after", [2, 13])
def test_resuming_reaches_the_weights_of_an_uninterrupted_run(run_cli, monkeypatch, after):
    write_image_directories("images")
    run_cli("must", *IMAGES, "--device", "cpu", "--out", "whole")
    interrupt_training(run_cli, monkeypatch, after, *IMAGES, "--device", "cpu")
    directory = runs.find_latest_run(finished=False)
    assert "unfinished" in run_cli("export", directory, fails=True)
    assert f"at step {after}" in run_cli("must", "--resume").err
    resumed, whole = runs.read_checkpoint(directory), runs.read_checkpoint(Path("whole"))
    assert has_same_weights(resumed["student"], whole["student"]) and has_same_weights(
        resumed["teacher"], whole["teacher"]
    )
    assert (directory / "log.csv").read_text() == Path("whole/log.csv").read_text()


def test_resuming_refuses_changed_data_and_changed_options(run_cli, monkeypatch):
    rows = generate_table_rows()
    interrupt_training(run_cli, monkeypatch, 3, write_table("t.csv", rows), *TABLE_FLAGS, *QUICK_FLAGS, "--out", "run")
    assert "--steps" in run_cli("must", "--resume", "--out", "run", "--steps", 99, fails=True)
    write_table("t.csv", rows[:-2])
    assert "data has changed" in run_cli("must", "--resume", "--out", "run", fails=True)


def test_a_directory_that_has_a_run_is_refused_and_unchanged(run_cli):
    command = ("must", write_table("t.csv", generate_table_rows()), *TABLE_FLAGS, *QUICK_FLAGS, "--out", "run")
    run_cli(*command)
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    assert "--resume" in run_cli(*command, fails=True)
    assert "NA, tuned recipe" in run_cli(*command, "--resume").out
    assert before == {path: path.read_bytes() for path in Path("run").iterdir()}


def test_a_stale_model_is_never_used_as_a_new_one(run_cli):
    Path("run").mkdir()
    Path("run/student.onnx").write_text("old")
    command = ("must", write_table("t.csv", generate_table_rows()), *TABLE_FLAGS, *QUICK_FLAGS, "--out", "run")
    assert "already has" in run_cli(*command, fails=True)
    assert "no checkpoint" in run_cli(*command, "--resume", fails=True)


def test_export_takes_the_newest_finished_run_and_names_it(run_cli, monkeypatch):
    table = write_table("t.csv", generate_table_rows())
    assert "no finished run" in run_cli("export", fails=True)
    for target in ("a", "b"):
        run_cli("must", table, *TABLE_FLAGS, *QUICK_FLAGS, "--target", target)
    interrupt_training(run_cli, monkeypatch, 1, table, *TABLE_FLAGS, *QUICK_FLAGS)
    assert "target b" in run_cli("export").err
    assert [path.parent.name[0] for path in runs.RUNS_DIRECTORY.glob("*/student.onnx")] == ["b"]


def test_a_targets_name_cannot_escape_the_runs_directory():
    assert runs.create_run_directory("../../etc").resolve().parent == runs.RUNS_DIRECTORY.resolve()


def test_a_full_disk_keeps_the_old_file(monkeypatch, tmp_path):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "run" / "checkpoint.pt"
    write_atomically(path, b"old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(UserError, match="No space left"):
        write_atomically(path, b"new")
    assert path.read_bytes() == b"old" and list(path.parent.iterdir()) == [path]


def test_a_loss_that_is_not_finite_stops_the_run(run_cli):
    command = (
        write_table("t.csv", generate_table_rows()),
        *TABLE_FLAGS,
        *QUICK_FLAGS,
        "--out",
        "run",
        "--lr",
        1e9,
        "--recipe",
        "paper",
    )
    assert "not finite" in run_cli("must", *command, fails=True)
    assert not Path("run/metrics.json").exists()


def test_a_damaged_or_newer_checkpoint_gets_one_line(run_cli):
    Path("run").mkdir()
    Path("run/checkpoint.pt").write_text("half a file")
    assert "damaged" in run_cli("export", "run", fails=True)
    torch.save({"format": runs.FORMAT_VERSION + 1}, "run/checkpoint.pt")
    assert "upgrade" in run_cli("export", "run", fails=True)


def test_resuming_a_finished_run_checks_the_data(run_cli):
    rows = generate_table_rows()
    run_cli("must", write_table("t.csv", rows), *TABLE_FLAGS, *QUICK_FLAGS, "--out", "run")
    write_table("t.csv", rows[:-2])
    assert "data has changed" in run_cli("must", "--resume", "--out", "run", fails=True)


def test_a_locked_or_unwritable_directory_is_refused_before_the_data_is_read(run_cli):
    with runs.open_run_directory({"out": "run"}):
        assert "another process" in run_cli("must", "missing.csv", "--out", "run", fails=True)
    Path("file").touch()
    assert "cannot write" in run_cli("must", "missing.csv", "--out", "file/run", fails=True)


def test_damage_inside_a_checkpoint_or_to_the_metrics_is_refused(run_cli):
    directory = Path(shutil.copytree(ROOT / "tests" / "stored" / "images", "run"))
    (directory / "metrics.json").write_text('{"metric": "acc')
    assert "metrics.json is damaged" in run_cli("export", directory, fails=True)
    content = bytearray((directory / "checkpoint.pt").read_bytes())
    weights = runs.read_checkpoint(directory)["teacher"]["body.1.weight"]
    offset = content.index(bytes(weights.untyped_storage().tolist()))
    content[offset : offset + 16] = bytes(16)
    (directory / "checkpoint.pt").write_bytes(content)
    assert "checkpoint.pt is damaged" in run_cli("export", directory, fails=True)
