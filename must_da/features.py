"""Features of a frozen backbone. Each distinct input is encoded once, and cached by its content."""

import hashlib
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import batched

import numpy as np
import torch
from torch import Tensor, nn

from must_da.console import UserError, create_progress_bar, logger
from must_da.data import ImageFiles, Inputs, iterate_chunks
from must_da.files import compute_file_digest, get_cache_directory, map_in_threads
from must_da.inference import TEXT_BATCH_SIZE
from must_da.models import convert_input
from must_da.text import TextTokenizer
from must_da.transformer import MAX_TOKENS

SLOW_ENCODING_SECONDS = 120  # Above this expected time, the user is told of a faster option.

type FeatureBatches = Iterator[tuple[np.ndarray, Tensor]]  # The indices of a batch, and its features (N, D).


def compute_backbone_digest(backbone: nn.Module, settings: object) -> str:
    digest = hashlib.sha256(str(settings).encode())
    for tensor in backbone.state_dict().values():
        digest.update(tensor.cpu().contiguous().numpy())
    return digest.hexdigest()[:16]


def load_or_encode(
    keys: Sequence[str], cache_name: str, encode: Callable[[np.ndarray], FeatureBatches], faster_option: str
) -> np.ndarray:
    """Return features (len(keys), D). encode(indices) is called for the distinct keys that are not in the cache."""
    get_cache_directory().mkdir(parents=True, exist_ok=True)
    path = get_cache_directory() / f"features-{cache_name}.sqlite"
    try:
        with closing(sqlite3.connect(path, timeout=600)) as cache, torch.no_grad():
            cache.execute("CREATE TABLE IF NOT EXISTS features (image TEXT PRIMARY KEY, value BLOB)")

            def get_cached(key: str) -> tuple[bytes]:
                return cache.execute("SELECT value FROM features WHERE image = ?", (key,)).fetchone()

            missing = {key: index for index, key in enumerate(keys) if not get_cached(key)}
            batches = encode(np.array(list(missing.values()), int))
            for indices, features in report_progress(batches, len(missing), faster_option):
                vectors = features.cpu().numpy()
                rows = [(keys[index], vector.tobytes()) for index, vector in zip(indices, vectors, strict=True)]
                cache.executemany("INSERT OR IGNORE INTO features VALUES (?, ?)", rows)
                cache.commit()
            return np.stack([np.frombuffer(get_cached(key)[0], np.float32) for key in keys])
    except sqlite3.Error as error:
        raise UserError(f"cannot use the cache {path} ({error}); delete it, or set MUST_CACHE") from error


def report_progress(batches: FeatureBatches, total: int, faster_option: str) -> FeatureBatches:
    """Show a progress bar, and after five seconds log the expected time once if it is long."""
    start_time = time.perf_counter()
    encoded_count = 0
    has_estimate = False
    with create_progress_bar("Encoding", total) as progress_bar:
        for indices, features in batches:
            yield indices, features
            encoded_count += len(indices)
            progress_bar.update(len(indices))
            elapsed_seconds = time.perf_counter() - start_time
            if elapsed_seconds > 5 and not has_estimate:
                has_estimate = True
                expected_seconds = elapsed_seconds * total / encoded_count
                if expected_seconds > SLOW_ENCODING_SECONDS:
                    progress_bar.clear()
                    logger.info(
                        f"Encoding {total:,} inputs takes about {expected_seconds / 60:.0f} minutes, once. "
                        f"{faster_option} is faster and usually less accurate."
                    )


def encode_images(x: Inputs, backbone: nn.Module) -> np.ndarray:
    device = next(backbone.parameters()).device

    def encode_batches(indices: np.ndarray) -> FeatureBatches:
        start = 0
        for chunk in iterate_chunks(x[indices]):
            yield indices[start : start + len(chunk)], backbone(convert_input(torch.from_numpy(chunk).to(device)))
            start += len(chunk)

    settings: object = x.shape[1:]
    if isinstance(x, ImageFiles):
        keys = list(map_in_threads(compute_file_digest, x.paths))
        if x.intensity_range:
            settings = (settings, x.intensity_range)
    else:
        keys = [hashlib.sha256(image.tobytes()).hexdigest() for image in x]
    return load_or_encode(keys, compute_backbone_digest(backbone, settings), encode_batches, "A smaller --image-size")


def encode_texts(texts: np.ndarray, tokenizer: TextTokenizer, backbone: nn.Module) -> np.ndarray:
    device = next(backbone.parameters()).device

    def encode_batches(indices: np.ndarray) -> FeatureBatches:
        # Texts of similar length share a batch, to minimize padding. Shuffled batches give a stable time estimate.
        lengths = [tokenizer.count_tokens(text) for text in texts[indices]]
        groups = list(batched(indices[np.argsort(lengths, kind="stable")], TEXT_BATCH_SIZE, strict=False))
        for position in np.random.default_rng(0).permutation(len(groups)):
            group = np.array(groups[position])
            tokens = tokenizer.encode_batch(texts[group])
            yield group, backbone(**{name: torch.from_numpy(array).to(device) for name, array in tokens.items()})

    keys = [hashlib.sha256(text.encode()).hexdigest() for text in texts]
    cache_name = compute_backbone_digest(backbone, (tokenizer.definition, MAX_TOKENS))
    return load_or_encode(keys, cache_name, encode_batches, "--backbone bag-of-words")
