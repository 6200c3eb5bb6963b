"""Image directories as users provide them."""

import itertools
import multiprocessing
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import CPU, QUICK_FLAGS, create_tiny_config, has_same_weights, train_new_state, write_image_directories
from PIL import Image

import must
from must_da import preprocessing, runs, user_data
from must_da.config import Config
from must_da.data import ImageFiles, is_labelled, load_dense
from must_da.preprocessing import preprocess_problem


def load_images(target="night"):
    return user_data.load_problem(Config(data="images", target=target))


def test_classes_match_by_name_and_hidden_or_unlabelled_directories_are_skipped(capsys):
    write_image_directories("images")
    shutil.rmtree("images/day/across")
    Path("images/dusk/down").rename("images/dusk/Down")
    for stray in ("images/.trash/down", "images/day/.thumbs", "images/new site"):
        shutil.copytree("images/day/cross", stray)
    problem = load_images()
    assert [name.lower() for name in problem.classes] == ["across", "cross", "down"]
    assert [(s.name, set(s.y)) for s in problem.sources] == [("day", {1, 2}), ("dusk", {0, 1, 2})]
    assert "new site" in capsys.readouterr().err


def test_a_flat_target_trains_in_the_same_order_as_a_labelled_one():
    write_image_directories("images")
    expected = runs.compute_fingerprint(load_images())
    for i, path in enumerate(sorted(Path("images/night").rglob("*.png"), reverse=True)):
        path.rename(f"images/night/{i}.png")
    assert runs.compute_fingerprint(load_images()) == expected and not is_labelled(load_images().test.y).any()


@pytest.mark.parametrize("resident", [0, 2**31])
def test_a_damaged_file_is_named_before_training(run_cli, monkeypatch, resident):
    monkeypatch.setattr(preprocessing, "MAX_RESIDENT_BYTES", resident)
    path = write_image_directories("images") / "day/down/1.png"
    path.write_bytes(path.read_bytes()[:200])
    assert str(path) in run_cli("must", "images", "--target", "night", "--out", "run", *QUICK_FLAGS, fails=True)
    assert not Path("run").exists()


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_streaming_from_disk_trains_the_same_weights_as_memory(method):
    write_image_directories("images")
    config = create_tiny_config(workers=1)
    resident, streamed = (
        preprocess_problem(replace(load_images(), is_streamed=s), config, CPU)[0] for s in (False, True)
    )
    assert isinstance(streamed.target.x, ImageFiles) and isinstance(resident.target.x, np.ndarray)
    before = multiprocessing.get_start_method()
    multiprocessing.set_start_method(method, force=True)
    try:
        assert has_same_weights(
            *(train_new_state(problem, config).student.state_dict() for problem in (resident, streamed))
        )
    finally:
        multiprocessing.set_start_method(before, force=True)


def test_sibling_directories_that_differ_in_case_are_two_classes():
    for directory in write_image_directories("images").iterdir():
        (directory / "cross").rename(directory / "Down")
    problem = load_images()
    assert problem.classes == ["Down", "across", "down"] and np.bincount(problem.test.y).tolist() == [4, 4, 4]


def test_split_directories_between_domain_and_class_are_skipped_and_unread_files_are_named(capsys):
    for domain in write_image_directories("original").iterdir():
        for split in ("train", "test/images"):
            shutil.copytree(domain, Path("images", domain.name, split))
    Path("images/night/train/down/IMG_1.HEIC").touch()
    problem = load_images()
    assert problem.classes == ["across", "cross", "down"] and np.bincount(problem.test.y).tolist() == [8, 8, 8]
    assert "IMG_1.HEIC" in capsys.readouterr().err


def test_one_intensity_range_serves_all_images_and_is_stored_with_the_model(run_cli):
    for domain, (name, level) in itertools.product(("day", "night"), (("dark", 1000), ("bright", 3000))):
        Path("images", domain, name).mkdir(parents=True)
        Image.fromarray(np.full((8, 8), level, np.uint16)).save(f"images/{domain}/{name}/0.tif")
    assert sorted(load_dense(replace(load_images().target.x, size=8))[:, 0, 0, 0]) == [0, 255]
    run_cli("must", "images", "--target", "night", "--backbone", "cnn4", "--out", "run", *QUICK_FLAGS)
    assert must.load_result("run").model.card["encoding"]["intensity_range"] == (1000, 3000)
