"""The conversion of raw inputs to the inputs of the trained networks: decoding, resizing, encoding, frozen features."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from PIL import Image
from torch import nn

from must_da import features, text
from must_da.config import Config
from must_da.console import UserError, create_progress_bar
from must_da.data import (
    MAX_RESIDENT_BYTES,
    TEXT_FIELD,
    Encoding,
    ImageFiles,
    Inputs,
    Problem,
    has_images,
    iterate_chunks,
    resize_image,
)
from must_da.defaults import is_transformer
from must_da.models import TARGET, StandardizeFeatures, convert_input, create_train_state
from must_da.resnet import ResNet, load_imagenet_weights, parse_resnet_depth
from must_da.transformer import load_transformer


def resize_inputs(x: Inputs, size: int) -> Inputs:
    if isinstance(x, ImageFiles):
        return replace(x, size=size)
    if x.shape[1:3] == (size, size):
        return x
    return np.stack([resize_image(Image.fromarray(image), size) for image in x])


def decode_images(x: Inputs, keep_pixels: bool) -> Inputs:
    """Read every file once, so that a damaged file is reported before training."""
    if not isinstance(x, ImageFiles):
        return x
    files = x if keep_pixels else replace(x, size=1)
    pixels = np.empty(files.shape, np.uint8)
    start = 0
    with create_progress_bar("Reading images", len(pixels)) as progress_bar:
        for chunk in iterate_chunks(files, max_rows=256):
            pixels[start : start + len(chunk)] = chunk
            start += len(chunk)
            progress_bar.update(len(chunk))
    return pixels if keep_pixels else x


def create_front(problem: Problem, config: Config, module: nn.Module | None) -> nn.Module:
    """Create the fixed module that precedes the trained network."""
    if config.freeze == "yes" and is_transformer(config.backbone):
        return load_transformer(
            config.backbone, "dinov2" if has_images(problem.target.x) else "bert", config.image_size
        )
    if config.freeze == "yes":
        resnet = ResNet(parse_resnet_depth(config.backbone))
        load_imagenet_weights(resnet, config.weights)
        return resnet.eval().to(memory_format=torch.channels_last)
    if module is None and isinstance(problem.target.x, np.ndarray) and problem.target.x.dtype.kind == "f":
        return StandardizeFeatures(torch.from_numpy(np.concatenate([source.x for source in problem.sources])))
    return nn.Identity()


def add_tokenizer(problem: Problem, config: Config) -> Problem:
    """Add the pretrained encoder's tokenizer, or else a bag-of-words vocabulary, to the encoding of a text problem."""
    from must_da.bag_of_words import create_vocabulary

    encoding = problem.encoding.copy()
    if config.freeze == "yes":
        encoding["tokenizer"] = text.load_pretrained_tokenizer(config.backbone).definition
    else:  # The vocabulary includes the target, whose own words the student learns.
        texts = [cell for domain in (*problem.sources, problem.target) for cell in domain.x[TEXT_FIELD]]
        encoding["tokenizer"], encoding["terms"] = create_vocabulary(texts)
    return replace(problem, encoding=encoding)


def create_converter(front: nn.Module, encoding: Encoding, image_size: int) -> Callable[[Inputs], Inputs]:
    """Return the function from raw inputs to network inputs, which training and Result.predict share."""
    has_backbone = any(True for _ in front.parameters())
    if "schema" in encoding:
        from must_da.encoding import RowEncoder, count_encoded_features

        encoders: list[Callable[[np.ndarray], Inputs]] = []
        if has_backbone:
            tokenizer = text.TextTokenizer(encoding["tokenizer"])
            encoders.append(lambda rows: features.encode_texts(rows[TEXT_FIELD], tokenizer, front))
        if count_encoded_features(encoding):
            encoders.append(RowEncoder(encoding, allow_sparse=not has_backbone))
        if len(encoders) == 1:
            return encoders[0]
        return lambda rows: np.hstack([encode(rows) for encode in encoders])
    if has_backbone:
        return lambda x: features.encode_images(resize_inputs(x, image_size), front)
    if image_size:
        return partial(resize_inputs, size=image_size)
    if isinstance(front, StandardizeFeatures):
        return lambda x: front(torch.from_numpy(x).to(front.mean)).cpu().numpy()
    return lambda x: x.astype(np.float32, copy=False)


def validate_module(module: nn.Module, problem: Problem, config: Config, device: torch.device) -> None:
    """Run a copy of the user's module on two samples, in training mode and in evaluation mode."""
    teacher = create_train_state(problem, config, device, module).teacher
    x = convert_input(torch.from_numpy(next(iterate_chunks(problem.target.x[np.zeros(2, int)]))).to(device))
    x = x[:1].expand(2, *x.shape[1:]).contiguous()
    for is_training in (True, False):
        output = teacher.train(is_training)(x, TARGET)
        if not isinstance(output, torch.Tensor):
            raise UserError(f"the network returns a {type(output).__name__}; make it return one tensor of logits")
        if output.shape != (2, problem.output_count):
            raise UserError(
                f"the network returns the shape {tuple(output.shape)} for 2 samples; "
                f"give it {problem.output_count} outputs, without a softmax"
            )


def preprocess_problem(
    problem: Problem, config: Config, device: torch.device, module: nn.Module | None = None
) -> tuple[Problem, nn.Module]:
    """Return the problem with network inputs, and the fixed module that precedes the network at inference."""
    torch.empty(31 << 20, dtype=torch.uint8)  # Raises glibc's mmap threshold, so that batches reuse freed memory.
    if "schema" in problem.encoding and TEXT_FIELD in problem.target.x.dtype.names:
        problem = add_tokenizer(problem, config)
    front = create_front(problem, config, module).to(device)
    image_size = config.image_size if has_images(problem.target.x) else 0
    problem = problem.map_inputs(create_converter(front, problem.encoding, image_size))
    if has_images(problem.target.x):
        byte_count = sum(np.prod(domain.x.shape) for domain in (*problem.sources, problem.target))
        keep_pixels = bool(byte_count <= MAX_RESIDENT_BYTES) and not problem.is_streamed
        problem = problem.map_inputs(partial(decode_images, keep_pixels=keep_pixels))
    if module is not None:
        validate_module(module, problem, config, device)
    return problem, front
