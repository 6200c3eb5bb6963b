"""The defaults that depend on the data and on the device."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from must_da.config import DEFAULT_TEXT_ENCODER, SCHEDULES, Config, DataKind, Options, create_config
from must_da.console import UserError, logger
from must_da.data import TEXT_FIELD, Problem, has_images

SMALL_TABLE_ROWS = 3000
# A CNN from scratch needs this many steps before the coupling, which otherwise reinforces its errors.
MIN_CNN_WARMUP_STEPS = 250
MAX_CNN_WARMUP = 0.8


def is_transformer(backbone: str) -> bool:
    """Return True for a hub repository or a local directory."""
    return "/" in backbone or Path(backbone, "config.json").exists()


def resolve_image_kind(problem: Problem, options: Options, device: torch.device) -> DataKind:
    requested = Config(**options)
    has_mlp_student = not requested.student or requested.student.startswith(("mlp", "deep"))
    requests_resnet = requested.weights or requested.freeze == "no" or not has_mlp_student
    if "backbone" in options:
        if is_transformer(requested.backbone):
            return DataKind.ENCODED_PHOTOS
    elif problem.kind == DataKind.PHOTOS and problem.is_user_data and not requests_resnet:
        return DataKind.ENCODED_PHOTOS

    if create_config(problem.kind, options).backbone.startswith("resnet"):
        is_frozen = requested.freeze == "yes" or (requested.freeze == "auto" and device.type == "cpu")
        return DataKind.FROZEN_PHOTOS if is_frozen and has_mlp_student else DataKind.PHOTOS
    if problem.kind == DataKind.PHOTOS:
        return DataKind.DIGITS if problem.classes else DataKind.COUNTS
    return problem.kind


def resolve_text_kind(problem: Problem, options: Options) -> DataKind:
    """Without --backbone, use the default encoder if its vocabulary covers the language of the text."""
    from must_da import text

    if "backbone" in options:
        return DataKind.TEXT if is_transformer(options["backbone"]) else DataKind.BAG_OF_WORDS
    tokenizer = text.load_pretrained_tokenizer(DEFAULT_TEXT_ENCODER)
    for domain in (*problem.sources, problem.target):
        if not tokenizer.covers_texts(domain.x[TEXT_FIELD][:: len(domain) // 200 + 1]):
            logger.info(f"{DEFAULT_TEXT_ENCODER} does not know the words of {domain.name}, so a bag of words is used.")
            return DataKind.BAG_OF_WORDS
    return DataKind.TEXT


def resolve_kind(problem: Problem, options: Options, device: torch.device, module: nn.Module | None) -> DataKind:
    if module is not None:
        return problem.kind
    if has_images(problem.target.x):
        return resolve_image_kind(problem, options, device)
    if problem.kind == DataKind.TEXT:
        return resolve_text_kind(problem, options)
    if problem.kind == DataKind.TABLE and sum(map(len, problem.sources)) < SMALL_TABLE_ROWS:
        return DataKind.SMALL_TABLE
    return problem.kind


def resolve_augmentation(problem: Problem, options: Options, config: Config) -> str:
    trains_on_pixels = has_images(problem.target.x) and config.freeze != "yes"
    if trains_on_pixels and problem.kind == DataKind.PHOTOS and problem.is_user_data and "augment" not in options:
        return "photos"
    is_for_pixels = config.augment in ("digits", "photos")
    if config.augment == "none" or is_for_pixels == trains_on_pixels:
        return config.augment
    if trains_on_pixels or not has_images(problem.target.x):
        raise UserError(f"--augment {config.augment} does not apply to {'images' if trains_on_pixels else 'features'}")
    logger.info(f"--augment {config.augment} has no effect on a frozen backbone; pass --freeze no to use it.")
    return "swap"


def is_cpu_with_bf16(device: torch.device) -> bool:
    capabilities = torch.cpu.get_capabilities()
    return device.type == "cpu" and any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))


def resolve_config(problem: Problem, options: Options, device: torch.device, module: nn.Module | None = None) -> Config:
    """Return `options`, completed with the defaults for this data and this device."""
    kind = resolve_kind(problem, options, device, module)
    config = create_config(kind, options)
    is_frozen = kind in (DataKind.FROZEN_PHOTOS, DataKind.ENCODED_PHOTOS, DataKind.TEXT)
    if config.freeze == "yes" and not is_frozen:
        raise UserError("--freeze yes needs a pretrained --backbone, and no --student other than an MLP")
    if config.freeze == "no" and is_frozen and has_images(problem.target.x):
        raise UserError(f"--freeze no needs a ResNet, and --backbone is {config.backbone}; omit one of the two")
    config = replace(config, target=problem.target.name, freeze="yes" if is_frozen else "no")

    resolved: Options = {"augment": resolve_augmentation(problem, options, config)}
    if config.backbone == "bag-of-words":
        resolved["backbone"] = create_config(DataKind.BAG_OF_WORDS, {}).backbone
    if module is not None and has_images(problem.target.x) and "image_size" not in options:
        resolved["image_size"] = problem.target.x.shape[1] or config.image_size  # Files have no size yet.
    if config.precision == "auto":
        resolved["precision"] = "bf16" if is_cpu_with_bf16(device) and module is None else "fp32"
    if (problem.is_user_data or kind == DataKind.PHOTOS) and "steps" not in options:
        schedule = SCHEDULES[kind]
        steps = schedule.epochs * sum(map(len, problem.sources)) // config.batch_size
        resolved["steps"] = int(np.clip(steps, schedule.min_steps, schedule.max_steps))
    if kind == DataKind.DIGITS and config.recipe == "tuned" and "warmup" not in options:
        min_warmup = MIN_CNN_WARMUP_STEPS / resolved.get("steps", config.steps)
        resolved["warmup"] = float(np.clip(min_warmup, config.warmup, MAX_CNN_WARMUP))
    return replace(config, **resolved)
