"""The options of a run, their defaults for each kind of data and recipe, and command-line parsing."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, fields
from enum import StrEnum
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

from must_da.console import ArgumentParser, UserError, format_list
from must_da.files import CPU_COUNT

type Options = dict[str, Any]  # A subset of the fields of Config.


class DataKind(StrEnum):
    """Selects a set of defaults."""

    DIGITS = "digits"  # Small images with class labels.
    DEMO = "demo"
    COUNTS = "counts"  # Small images with numeric labels.
    PHOTOS = "photos"  # With a ResNet that is trained whole.
    FROZEN_PHOTOS = "frozen photos"  # With a frozen ResNet.
    ENCODED_PHOTOS = "encoded photos"  # With a frozen transformer.
    TEXT = "text"  # With a frozen transformer.
    BAG_OF_WORDS = "bag of words"
    TABLE = "table"
    SMALL_TABLE = "small table"
    FEATURES = "features"  # Dense arrays from Python.


@dataclass(frozen=True)
class Config:
    """The settings of a run. The defaults here are for digits; KIND_DEFAULTS and RECIPES override them."""

    # Data
    data: Annotated[str, "your data: a directory <domain>/<class>/<image>, a table or a directory of tables"] = ""
    target: Annotated[str, "the domain to adapt to; omit for the demo"] = ""
    sources: Annotated[tuple[str, ...], "the labelled domains to train on; by default all others"] = ()
    data_dir: Annotated[str, "the directory of the benchmark data sets; also set by MUST_DATA"] = ""
    protocol: Annotated[Literal["transductive", "inductive"], "Amazon: adapt on test or training reviews"] = "inductive"
    task: Annotated[Literal["classification", "regression"], "predict a class or a number"] = "classification"
    domain_column: Annotated[str, "the column that names each row's domain"] = ""
    label_column: Annotated[str, "the column to predict"] = ""
    text_column: Annotated[tuple[str, ...], "columns of free text"] = ()
    image_column: Annotated[str, "a column of image paths, relative to the table"] = ""
    ignore_columns: Annotated[tuple[str, ...], "columns that the model must not use"] = ()
    exact_labels: Annotated[bool, "labels are case-sensitive, and only an empty one is missing"] = False
    encoding: Annotated[str, "the text encoding of a table, such as cp1252; by default it is detected"] = ""
    image_size: Annotated[int, "the side length in pixels to which images are resized"] = 32

    # Networks
    backbone: Annotated[
        str,
        "cnn<width>, mlp<width>, deep<width>, resnet18|34|50|101|152, bag-of-words, "
        "or the hub repository or local directory of a DINOv2 or BERT encoder",
    ] = "cnn32"
    student: Annotated[str, "the student's network, if it differs from the teacher's"] = ""
    weights: Annotated[str, "a safetensors file for the ResNet backbone, instead of the hub's"] = ""
    freeze: Annotated[Literal["auto", "yes", "no"], "train only a head on a ResNet; auto: yes on a CPU"] = "auto"
    head: Annotated[str, "the network on top of a frozen backbone"] = "mlp256"

    # Method
    recipe: Annotated[Literal["tuned", "paper", "source-only"], "a named set of the options below"] = "tuned"
    lam: Annotated[float, "lambda of Eq. 3: the weight of L_student in the teacher's loss"] = 1.0
    threshold: Annotated[float, "C_th: target samples with a lower confidence are masked"] = 0.5
    warmup: Annotated[float, "the fraction of the steps in which only the teacher trains"] = 0.25
    pseudo_label: Annotated[float, "the weight of cross pseudo supervision; 0 selects the paper's l2"] = 1.0
    temperature: Annotated[float, "the softmax temperature of pseudo-labels; below 1 it sharpens them"] = 0.5
    strong_views: Annotated[bool, "couple the networks on an augmented view of the target"] = True
    augment: Annotated[Literal["digits", "photos", "swap", "dropout", "none"], "the augmentation"] = "digits"
    noise: Annotated[float, "--augment swap or dropout: the fraction of features that changes"] = 0.5
    domain_statistics: Annotated[bool, "give each domain its own batch norm statistics"] = True
    align_classes: Annotated[bool, "keep the class frequencies of pseudo-labels as after the warm-up"] = False
    rehearse: Annotated[bool, "your data: select the strategy by leave-one-domain-out validation"] = True
    select: Annotated[Literal["reverse", "student", "no"], "select lambda and C_th without target labels"] = "no"

    # Optimization
    steps: Annotated[int, "the number of training steps"] = 4750
    batch_size: Annotated[int, "samples in each step, from a source and from the target each"] = 64
    optimizer: Annotated[Literal["muon", "adamw", "sgd"], "muon: Muon for convolutions, AdamW for the rest"] = "muon"
    lr: Annotated[float, "the peak learning rate"] = 6e-3
    weight_decay: Annotated[float, "the weight decay"] = 0.03
    dropout: Annotated[float, "the dropout rate in the hidden layers of deep<width>"] = 0.0
    seed: Annotated[int, "seeds the data sample, the weights and every batch"] = 0

    # Execution
    out: Annotated[str, "the run directory; by default a new one under runs/"] = ""
    resume: Annotated[bool, "continue the run in --out, or else the latest unfinished run"] = False
    device: Annotated[Literal["auto", "cpu", "cuda", "mps"], "auto: CUDA if there is a GPU, else the CPU"] = "auto"
    precision: Annotated[Literal["auto", "fp32", "bf16"], "auto: bf16 on a CPU that has it natively"] = "auto"
    compile: Annotated[bool, "use torch.compile, with CUDA graphs on a GPU"] = False
    workers: Annotated[int, "processes that read images which do not fit in memory"] = min(8, CPU_COUNT)

    @property
    def warmup_steps(self) -> int:
        return round(self.warmup * self.steps)

    @property
    def coupled_steps(self) -> int:
        return self.steps - self.warmup_steps

    def __post_init__(self) -> None:
        for field in fields(self):
            value_type = get_args(field.type)[0]
            value = getattr(self, field.name)
            flag = format_flag(field.name)
            if get_origin(value_type) is Literal and value not in get_args(value_type):
                raise UserError(f"{flag} is {value!r}; choose one of {format_list(get_args(value_type))}")
            minimum, maximum = VALUE_RANGES.get(field.name, (0, 2**31))
            if value_type in (int, float) and not minimum <= value <= maximum:
                raise UserError(f"{flag} is {value}; give a number from {minimum} to {maximum}")


VALUE_RANGES: dict[str, tuple[float, float]] = {
    "threshold": (0, 1),
    "warmup": (0, 1),
    "noise": (0, 0.95),
    "dropout": (0, 0.95),
    "image_size": (8, 2048),
    "temperature": (0.01, 100),
    "steps": (1, 10**9),
    "batch_size": (2, 65536),
}

FEATURE_DEFAULTS: Options = dict(
    backbone="mlp64",
    augment="swap",
    optimizer="adamw",
    precision="fp32",
    lr=2e-3,
    weight_decay=0.05,
    steps=400,
    lam=0.5,
    temperature=1.0,
    threshold=0.6,
)
# Centring each domain on its own mean would erase a difference in class frequencies, so validation has to support it.
FIXED_FEATURE_DEFAULTS: Options = FEATURE_DEFAULTS | dict(domain_statistics=False, align_classes=True)
DEFAULT_TEXT_ENCODER = "intfloat/e5-small-v2"
RESNET_DEFAULTS: Options = dict(backbone="resnet50", image_size=224)
KIND_DEFAULTS: dict[DataKind, Options] = {
    DataKind.DIGITS: {},
    DataKind.DEMO: dict(backbone="cnn16", steps=600, batch_size=48, lr=1e-2, warmup=0.6, lam=0.5, align_classes=True),
    DataKind.COUNTS: dict(
        task="regression",
        backbone="cnn16",
        image_size=48,
        steps=1000,
        batch_size=32,
        warmup=0.8,
        lr=3e-3,
        weight_decay=0.05,
        lam=0.5,
    ),
    DataKind.PHOTOS: RESNET_DEFAULTS
    | dict(augment="photos", optimizer="adamw", lr=5e-5, weight_decay=0.05, warmup=0.2, lam=0.5, batch_size=32),
    DataKind.FROZEN_PHOTOS: FEATURE_DEFAULTS | RESNET_DEFAULTS | dict(temperature=0.2, lam=0.2),
    DataKind.ENCODED_PHOTOS: FIXED_FEATURE_DEFAULTS
    | dict(backbone="facebook/dinov2-small", image_size=154, temperature=0.2, lam=0.2),
    DataKind.TEXT: FIXED_FEATURE_DEFAULTS
    | dict(backbone=DEFAULT_TEXT_ENCODER, temperature=0.5, noise=0.3, lr=1e-3, weight_decay=1.0),
    DataKind.BAG_OF_WORDS: FEATURE_DEFAULTS
    | dict(augment="dropout", steps=700, batch_size=128, weight_decay=2.0, warmup=0.35, lam=0.35, precision="auto"),
    DataKind.TABLE: FIXED_FEATURE_DEFAULTS
    | dict(backbone="deep128", noise=0.0, lr=3e-3, batch_size=256, weight_decay=0.5),
    DataKind.SMALL_TABLE: FIXED_FEATURE_DEFAULTS
    | dict(backbone="deep128", noise=0.1, lr=3e-3, dropout=0.2, weight_decay=10.0),
    DataKind.FEATURES: FEATURE_DEFAULTS | dict(noise=0.1, lr=3e-3),
}


class Schedule(NamedTuple):
    """The default length of a run on user data: `epochs` over the sources, clipped to a range of steps."""

    epochs: int
    min_steps: int
    max_steps: int


SCHEDULES = {
    DataKind.DIGITS: Schedule(40, 400, Config.steps),
    DataKind.COUNTS: Schedule(10, 400, 5000),
    DataKind.PHOTOS: Schedule(10, 200, 20_000),
    DataKind.FROZEN_PHOTOS: Schedule(20, 400, 20_000),
    DataKind.ENCODED_PHOTOS: Schedule(20, 400, 20_000),
    DataKind.TEXT: Schedule(8, 400, 20_000),
    DataKind.BAG_OF_WORDS: Schedule(16, 400, 20_000),
    DataKind.TABLE: Schedule(30, 400, 20_000),
    DataKind.SMALL_TABLE: Schedule(10, 100, 400),
    DataKind.FEATURES: Schedule(10, 400, 20_000),
}

SOURCE_ONLY_OPTIONS: Options = dict(warmup=1.0, domain_statistics=False)
RECIPES: dict[str, Options] = {
    "tuned": {},
    "paper": dict(
        lam=0.5,
        domain_statistics=True,
        align_classes=False,
        optimizer="sgd",
        lr=0.03,
        weight_decay=5e-4,
        pseudo_label=0.0,
        strong_views=False,
        threshold=0.9,
        warmup=1 / 3,
    ),
    "source-only": SOURCE_ONLY_OPTIONS,
}
PRETRAINED_SGD_LR = 1e-3  # The paper's learning rate, which is for networks that start from ImageNet weights.


def create_config(kind: DataKind, options: Options) -> Config:
    """Merge the defaults of `kind`, the recipe and `options`, in increasing priority."""
    defaults = KIND_DEFAULTS[kind] | RECIPES[Config(**options).recipe]
    if kind == DataKind.PHOTOS and defaults["optimizer"] == "sgd":
        defaults["lr"] = PRETRAINED_SGD_LR
    return Config(**defaults | options)


def format_flag(field_name: str) -> str:
    if field_name == "lam":
        return "--lambda"
    return "--" + field_name.replace("_", "-")


def parse_options(arguments: Sequence[str] | None = None) -> Options:
    """Return only the options on the command line, because the defaults depend on the data."""
    parser = ArgumentParser(
        description="Train a model for a domain that has no labels.", argument_default=argparse.SUPPRESS
    )
    for field in fields(Config):
        value_type, help_text = get_args(field.type)
        flags = [format_flag(field.name)]
        keywords: dict[str, Any] = {"dest": field.name, "help": help_text}
        if field.name == "data":
            flags = []
            keywords["nargs"] = "?"
        elif value_type is bool:
            keywords["action"] = argparse.BooleanOptionalAction
        elif get_origin(value_type) is Literal:
            keywords["choices"] = get_args(value_type)
        elif get_origin(value_type) is tuple:
            keywords["nargs"] = "+"
        else:
            keywords["type"] = value_type
        if field.name == "select":
            keywords.update(nargs="?", const="reverse")
        parser.add_argument(*flags, **keywords)
    options = vars(parser.parse_args(arguments))
    return {name: tuple(value) if isinstance(value, list) else value for name, value in options.items()}
