"""Augmentations preserve what defines a label."""

import torch
from helpers import create_tiny_config

from must_da.augmentation import augment_batch


def test_photo_augmentation_keeps_colour_and_a_small_defect():
    x = torch.zeros(200, 3, 32, 32)
    x[:, 0], x[:, :, 14:18, 14:18] = 0.8, 1
    seen = augment_batch(x, create_tiny_config(augment="photos"), strong=True)
    assert (seen[:, 0].mean((1, 2)) > seen[:, 2].mean((1, 2)) + 0.3).all() and (seen[:, 2].amax((1, 2)) > 0.6).all()
