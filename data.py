"""Domains, adaptation problems and their splits, and the decoding of images.

This module does not import torch, because inference reads its inputs with the same code.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
from PIL import Image, ImageOps

from must_da.config import DataKind
from must_da.console import UserError, format_list, logger
from must_da.files import list_files, map_in_threads

# One sample in each row: a NumPy array, a SciPy CSR matrix, ImageFiles, or a structured array of parsed table rows.
type Inputs = Any
type IntensityRange = tuple[float, float]  # The pixel values that map to 0 and 255.

UNLABELLED = -1  # The class index of a sample without a label.
TEXT_FIELD = "text"  # The field of a table row that has its joined text columns.
FULL_INTENSITY_RANGE = (0.0, 0.0)  # Stands for 0 to 65,535 in integer images, and for 0 to 1 in float images.
MAX_RESIDENT_BYTES = 2**31  # Larger inputs are not held as one dense array, but loaded batch by batch.
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif", ".ppm", ".pgm")
Image.MAX_IMAGE_PIXELS = 250_000_000  # Above the largest phone cameras. Pillow raises an error at twice this value.

# ---------------------------------------------------------------------------------------------------------------------
# Domains and problems


@dataclass(frozen=True)
class Domain:
    """Samples `x` from one distribution, with optional labels `y`.

    `fit` takes arrays, tensors, DataFrames, and lists of texts or of image paths. Inside a Problem, images are uint8
    (N, H, W, 3), features are float (N, D), and `y` has class indices (UNLABELLED if missing) or floats (NaN).
    """

    name: str
    x: Inputs
    y: Any = None
    origin: str = "arrays"

    def __len__(self) -> int:
        return int(self.x.shape[0]) if hasattr(self.x, "shape") else len(self.x)

    def select_rows(self, indices: np.ndarray) -> Domain:
        y = None if self.y is None else self.y[indices]
        return replace(self, x=self.x[indices], y=y)

    def drop_labels(self) -> Domain:
        return replace(self, y=None)


class Encoding(TypedDict, total=False):
    """How files become inputs. It is fixed in training, and stored with the model as JSON."""

    schema: list[Any]  # A tables.ColumnSpec for each column of a table.
    tokenizer: str  # The content of a tokenizer.json.
    terms: list[list[int]]  # The token IDs of each term in a bag of words.
    image_column: str
    intensity_range: IntensityRange  # For images of more than 8 bits.
    svmlight: int  # The number of features in an svmlight file.
    columns: list[Any]  # The schema of a format 1 model.


@dataclass(frozen=True)
class Problem:
    """K labelled sources, an unlabelled target, and the target samples that are predicted and scored at the end."""

    kind: DataKind
    sources: list[Domain]
    target: Domain
    test: Domain  # Shares `x` with `target` if the protocol is transductive.
    classes: list[str]  # Empty for a regression.
    encoding: Encoding = field(default_factory=Encoding)
    class_labels: Sequence[Any] = ()  # The classes in the type that the user gave, such as int.
    test_names: Sequence[str] = ()
    is_user_data: bool = False  # False for a benchmark, which runs without safeguards.
    is_streamed: bool = False  # Read images from disk for each batch, even if they fit in memory.

    def __post_init__(self) -> None:
        assert self.target.y is None, "training must not see the target's labels"

    @property
    def output_count(self) -> int:
        return len(self.classes) or 1

    def map_inputs(self, convert: Callable[[Inputs], Inputs]) -> Problem:
        """Return the same problem with `convert` applied to the inputs of each domain."""
        sources = [replace(source, x=convert(source.x)) for source in self.sources]
        target = replace(self.target, x=convert(self.target.x))
        is_transductive = self.test.x is self.target.x
        test = replace(self.test, x=target.x if is_transductive else convert(self.test.x))
        return replace(self, sources=sources, target=target, test=test)

    def get_test_name(self, index: int) -> str:
        if self.test_names:
            return self.test_names[index]
        return f"{self.test.name}:{index + 1}"

    def compute_label_scaling(self) -> tuple[float, float]:
        """Return the mean and standard deviation that standardize a regression's labels, or (0, 1) for classes."""
        if self.classes:
            return 0.0, 1.0
        labels = np.concatenate([source.y for source in self.sources])
        return float(labels.mean()), float(labels.std()) or 1.0


def is_labelled(y: np.ndarray) -> np.ndarray:
    if y.dtype.kind == "f":
        return np.isfinite(y)
    return y != UNLABELLED


def compute_metric(predictions: np.ndarray, y: np.ndarray | None, balanced: bool = False) -> float | None:
    """Return the accuracy of probabilities (N, C), or the mean absolute error of values (N, 1).

    Unlabelled samples are excluded, and the result is None without any label. balanced=True weights classes equally.
    """
    if y is None or not is_labelled(y).any():
        return None
    predictions = predictions[is_labelled(y)]
    y = y[is_labelled(y)]
    if predictions.shape[1] == 1:
        return float(np.abs(predictions[:, 0] - y).mean())
    weights = 1 / np.bincount(y)[y] if balanced else None
    return float(np.average(predictions.argmax(axis=1) == y, weights=weights))


# ---------------------------------------------------------------------------------------------------------------------
# Splits


def concatenate_domains(domains: Sequence[Domain]) -> Domain:
    """Merge labelled domains into one."""
    parts = [domain.x for domain in domains]
    x: Inputs
    if isinstance(parts[0], ImageFiles):
        x = replace(parts[0], paths=[path for part in parts for path in part.paths])
    elif isinstance(parts[0], np.ndarray):
        x = np.concatenate(parts)
    else:
        from scipy import sparse

        x = sparse.vstack(parts, format="csr")
    return Domain("sources", x, np.concatenate([domain.y for domain in domains]))


def sample_domain(domain: Domain, max_rows: int, rng: np.random.Generator) -> Domain:
    """Return at most max_rows random samples, loaded into memory."""
    sample = domain.select_rows(rng.permutation(len(domain))[:max_rows])
    if isinstance(sample.x, ImageFiles):
        return replace(sample, x=np.concatenate(list(iterate_chunks(sample.x))))
    return sample


def split_sources(problem: Problem, seed: int) -> tuple[Problem, Domain]:
    """Return the problem with 80% of each source, and the other 20% of all sources as a validation set."""
    rng = np.random.default_rng(seed)
    training_parts = []
    validation_parts = []
    for source in problem.sources:
        indices = rng.permutation(len(source))
        validation_count = len(source) // 5
        training_parts.append(source.select_rows(indices[validation_count:]))
        validation_parts.append(source.select_rows(indices[: max(1, validation_count)]))
    return replace(problem, sources=training_parts), concatenate_domains(validation_parts)


# ---------------------------------------------------------------------------------------------------------------------
# Images


@dataclass(frozen=True)
class ImageFiles:
    """Images that are indexed like an array (N, size, size, 3), and stay on disk until load_dense reads them."""

    paths: list[str]
    size: int = 0
    intensity_range: IntensityRange | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.paths), self.size, self.size, 3

    def __getitem__(self, indices: Iterable[int]) -> ImageFiles:
        return replace(self, paths=[self.paths[index] for index in indices])


def has_images(x: Inputs) -> bool:
    return isinstance(x, ImageFiles) or x.dtype == np.uint8


def is_image_path(path: str) -> bool:
    return path.lower().endswith(IMAGE_SUFFIXES)


def list_images(directory: str | Path) -> Iterator[str]:
    """Yield the images at any depth under `directory`, and finally log the other files."""
    skipped_paths = []
    for path in list_files(directory):
        if is_image_path(path):
            yield path
        else:
            skipped_paths.append(path)
    if skipped_paths:
        logger.info(f"Skipped files that are not in a supported image format: {format_list(skipped_paths, 3)}")


def measure_intensity_range(image: Image.Image) -> IntensityRange | None:
    """Return the range of an image of more than 8 bits, without its most extreme pixels. Otherwise return None."""
    if not image.mode.startswith(("I", "F")):
        return None
    low, high = np.quantile(np.nan_to_num(np.asarray(image, np.float32)), (0.001, 0.999), method="nearest")
    return float(low), float(high)


def convert_to_rgb(image: Image.Image, intensity_range: IntensityRange | None) -> Image.Image:
    """Convert any Pillow mode to 8-bit RGB. Image.convert alone saturates 16-bit grey and makes transparency black."""
    if image.mode.startswith(("I", "F")):
        low, high = intensity_range or measure_intensity_range(image) or FULL_INTENSITY_RANGE
        type_maximum = 1 if image.mode == "F" else 65_535
        spans_type_range = intensity_range is None and 0 <= low < low + type_maximum / 2 < high <= type_maximum
        if low == high or spans_type_range:
            low, high = 0, type_maximum
        pixels = (np.nan_to_num(np.asarray(image, np.float32)) - low) * (255 / (high - low))
        image = Image.fromarray(pixels.round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image.convert("RGB")


def resize_image(image: Image.Image, size: int) -> np.ndarray:
    return np.asarray(image.resize((size, size), Image.Resampling.BILINEAR))


def open_image[T](path: str, read: Callable[[Image.Image], T]) -> T:
    """Return read(image), and report a decoding error as a UserError that names the file."""
    try:
        with Image.open(path) as image:
            return read(image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"cannot read the image {path} ({error}); replace or remove it") from error


def read_image(path: str, size: int, intensity_range: IntensityRange | None = None) -> np.ndarray:
    """Read an image file as upright uint8 RGB, (size, size, 3). By default, intensity_range is the image's own."""

    def decode_image(image: Image.Image) -> np.ndarray:
        image.draft("RGB", (4 * size, 4 * size))  # A large JPEG decodes much faster at a fraction of its size.
        image.load()
        image.getexif()  # Caches the orientation. Without the raw EXIF block, Pillow does not rewrite mistyped tags.
        image.info.pop("exif", None)
        ImageOps.exif_transpose(image, in_place=True)
        return resize_image(convert_to_rgb(image, intensity_range), size)

    return open_image(path, decode_image)


# ---------------------------------------------------------------------------------------------------------------------
# Loading


def load_dense(x: Inputs) -> np.ndarray:
    if isinstance(x, ImageFiles):
        return np.stack([read_image(path, x.size, x.intensity_range) for path in x.paths])
    if isinstance(x, np.ndarray):
        return x
    return x.toarray()


def get_chunk_size(sample_shape: Sequence[int]) -> int:
    """Return the number of samples that have about a million values in total."""
    return max(1, 2**20 // int(np.prod(sample_shape)))


def iterate_chunks(x: Inputs, max_rows: int = 4096) -> Iterator[np.ndarray]:
    """Yield all of `x` in order, as dense arrays of a few megabytes."""
    row_count = x.shape[0]
    chunk_size = min(max_rows, get_chunk_size(x.shape[1:]))
    chunks = (x[np.arange(start, min(start + chunk_size, row_count))] for start in range(0, row_count, chunk_size))
    if isinstance(x, ImageFiles):
        return map_in_threads(load_dense, chunks)
    return map(load_dense, chunks)
