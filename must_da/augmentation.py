"""Label-preserving augmentations of a whole batch, on its device. Images are float (N, 3, H, W), features (N, D)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from must_da.config import Config

DIGIT_WARP_STRENGTH = 0.3
PHOTO_WARP_STRENGTH = 0.12


def augment_batch(x: Tensor, config: Config, strong: bool = False) -> Tensor:
    """Apply config.augment to each sample. strong=True adds cutout to digits."""
    match config.augment:
        case "digits":
            x = augment_digits(x)
            if strong and config.task == "classification":  # Cutout would hide objects that a regression counts.
                x = apply_cutout(x)
        case "photos":  # Hue, handedness or a small region may define the class, so all three are preserved.
            x = warp_images(x, PHOTO_WARP_STRENGTH)
            x = jitter_brightness_contrast(x)
        case "swap":
            x = swap_features(x, config.noise)
        case "dropout":
            x = drop_features(x, config.noise)
    return x


def augment_digits(x: Tensor) -> Tensor:
    x = warp_images(x, DIGIT_WARP_STRENGTH)
    third = len(x) // 3  # A batch is in random order, so its thirds are random subsets.
    if third > 0:
        x = torch.cat([blend_texture(x[:third]), blur_images(x[third : 2 * third]), x[2 * third :]])
    return mix_channels(x)


def sample_uniform(x: Tensor, *shape: int) -> Tensor:
    """Return random numbers in [-1, 1] of shape (len(x), *shape)."""
    return x.new_empty(len(x), *shape).uniform_(-1, 1)


def get_pixel_coordinates(size: int, device: torch.device) -> Tensor:
    """Return (x, y, 1) for each pixel centre of an image that spans [-1, 1]: (size², 3)."""
    axis = (torch.arange(size, device=device) + 0.5) * 2 / size - 1
    y, x = torch.meshgrid(axis, axis, indexing="ij")
    return torch.stack([x, y, torch.ones_like(x)], dim=2).view(-1, 3)


def warp_images(x: Tensor, strength: float) -> Tensor:
    """Scale each axis by up to `strength`, and shear, rotate and translate by about half as much."""
    batch_size, _, size, _ = x.shape
    identity = torch.eye(3, 2, device=x.device)
    affine = identity + strength * (0.45 + 0.55 * identity) * sample_uniform(x, 3, 2)
    grid = (get_pixel_coordinates(size, x.device) @ affine).view(batch_size, size, size, 2)
    return F.grid_sample(x, grid, padding_mode="border", align_corners=False)


def mix_channels(x: Tensor) -> Tensor:
    """Mix the colour channels linearly, and invert half of the images."""
    mixing = torch.eye(3, device=x.device) + 0.5 * sample_uniform(x, 3, 3)
    mixing = mixing * sample_uniform(x, 1, 1).sign()
    return (mixing @ x.flatten(2)).view(x.shape)


def jitter_brightness_contrast(x: Tensor) -> Tensor:
    contrast = 1 + 0.3 * sample_uniform(x, 1, 1, 1)
    brightness = 0.1 * sample_uniform(x, 1, 1, 1)
    return ((x - 0.5) * contrast + 0.5 + brightness).clamp(0, 1)


def resample_images(x: Tensor, size: int) -> Tensor:
    return F.interpolate(x, size, mode="bilinear" if size > x.shape[2] else "area")


def blur_images(x: Tensor) -> Tensor:
    size = x.shape[2]
    return resample_images(resample_images(x, 2 * size // 5), size)


def blend_texture(x: Tensor) -> Tensor:
    """Return the absolute difference from a random texture, which inverts some regions of each image."""
    minimum = x.amin(dim=(1, 2, 3), keepdim=True)
    maximum = x.amax(dim=(1, 2, 3), keepdim=True)
    texture = 0.5 + 0.35 * sample_uniform(x, 1, 1, 1) + 0.2 * sample_uniform(x, 3, 1, 1)
    for resolution in (6, 18):
        amplitude = sample_uniform(x, 1, 1, 1)
        grey_noise = 0.3 * sample_uniform(x, 1, resolution, resolution)
        colour_noise = 0.1 * sample_uniform(x, 3, resolution, resolution)
        texture = texture + resample_images(amplitude * (grey_noise + colour_noise), x.shape[2])
    normalized = (x - minimum) / (maximum - minimum + 1e-3)
    return (normalized - texture.clamp(0, 1)).abs()


def apply_cutout(x: Tensor) -> Tensor:
    """Fill a random square, a third of the image's side, with the image's mean colour."""
    size = x.shape[2]
    axis = get_pixel_coordinates(size, x.device)[:size, 0]
    is_near_centre = (axis - sample_uniform(x, 2, 1)).abs() < 1 / 3  # (N, 2, size)
    is_inside = is_near_centre[:, :1, :, None] & is_near_centre[:, 1:, None, :]  # (N, 1, size, size)
    return torch.where(is_inside, x.mean(dim=(2, 3), keepdim=True), x)


def swap_features(x: Tensor, probability: float) -> Tensor:
    """Replace each feature, with `probability`, by that of another row. This is valid for any feature scale."""
    return torch.where(torch.rand_like(x) < probability, x.roll(1, dims=0), x)


def drop_features(x: Tensor, probability: float) -> Tensor:
    """Apply dropout with N + D random numbers instead of N × D, which would dominate the step on a CPU."""
    uniform = (torch.rand_like(x[:1]) + torch.rand_like(x[:, :1])).frac_()
    return uniform.ge_(probability).mul_(x).div_(1 - probability)
