"""Generated data for single experiments: the 2D problems, patched MNIST, and a stand-in for WebCamT's cameras."""

from dataclasses import replace

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from must_da import benchmarks, render
from must_da.config import Config, DataKind
from must_da.data import Domain, Problem

# The centres of the two classes, in the source and in the target.
CLASS_CENTRES = {
    "figure2": ([(-1.5, -1.5), (1.5, -1.5)], [(-0.6, 1.5), (2.3, 1.5)]),  # The target is shifted sideways.
    "figure5": ([(-1.0, -1.0), (1.0, 1.0)], [(0.0, -1.0), (0.0, 1.0)]),  # Only the vertical feature transfers.
}
CAMERAS = ("bridge", "harbour", "market", "park", "station", "tunnel")


def create_2d_problem(name: str) -> Problem:
    rng = np.random.default_rng(0)
    y = np.arange(400) % 2
    x, z = (np.array(centres)[y] + 0.28 * rng.normal(size=(len(y), 2)) for centres in CLASS_CENTRES[name])
    if name == "figure5":
        z[:, 0] = rng.uniform(-2.5, 2.5, len(y))
    source = Domain("source", x.astype(np.float32), y)
    test = Domain("target", z.astype(np.float32), y)
    return Problem(DataKind.FEATURES, [source], test.drop_labels(), test, ["0", "1"])


def create_patched_mnist(config: Config) -> Problem:
    """Section 5.3: in the source, each image of the digit n has a white corner of n × n pixels."""
    train, test = benchmarks.load_digit_splits("mnist", benchmarks.get_data_directory(config), config.seed)
    source = replace(train.select_rows(np.arange(0, len(train), 2)), name="patched")
    target = train.select_rows(np.arange(1, len(train), 2))
    for image, label in zip(source.x, source.y, strict=True):
        image[:label, :label] = 255
    return Problem(DataKind.DIGITS, [source], target.drop_labels(), test, list(render.DIGITS))


def render_camera(name: str, frame_count: int, seed: int) -> Domain:
    """Render frames of 0 to 12 cars, with this camera's background, road angle, scale, brightness and noise."""
    camera_rng = np.random.default_rng(CAMERAS.index(name))
    rng = np.random.default_rng([seed, CAMERAS.index(name)])
    background = Image.fromarray(render.sample_photo_patches(1, 128, camera_rng)[0])
    background = background.filter(ImageFilter.GaussianBlur(6)).convert("RGBA")
    angle, scale, road_grey, brightness, noise = camera_rng.uniform((0, 0.8, 50, 0.5, 2), (180, 1.2, 150, 1.1, 10))
    positions = [(x, y) for x in range(14, 120, 20) for y in (42, 57, 72, 87)]
    car_counts = rng.integers(13, size=frame_count)
    frames = []
    for car_count in car_counts:
        road = Image.new("RGBA", (128, 128))
        draw = ImageDraw.Draw(road)
        draw.rectangle((0, 32, 128, 97), (int(road_grey),) * 3)
        for x, y in rng.permutation(positions)[:car_count] + rng.normal(0, (2, 1), (car_count, 2)):
            body = (x - 7 * scale, y - 4 * scale, x + 7 * scale, y + 4 * scale)
            draw.rounded_rectangle(body, 2, tuple(rng.integers(256, size=3)))
            draw.rectangle((x + scale, y - 3 * scale, x + 3 * scale, y + 3 * scale), (20, 30, 40))
        frame = Image.alpha_composite(background, road.rotate(angle)).convert("RGB").resize((48, 48))
        frames.append(np.asarray(frame) * brightness * rng.uniform(0.8, 1.2) + rng.normal(0, noise, (48, 48, 3)))
    images = np.clip(frames, 0, 255).astype(np.uint8)
    return Domain(name, images, car_counts.astype(float), "rendered here, a stand-in for WebCamT")


def create_counting_problem(config: Config) -> Problem:
    sources = [render_camera(name, 1000, seed=0) for name in CAMERAS if name != config.target]
    target = render_camera(config.target, 1000, seed=0)
    test = render_camera(config.target, 500, seed=1)
    return Problem(DataKind.COUNTS, sources, target.drop_labels(), test, classes=[], is_user_data=True)
