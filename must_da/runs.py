"""The run directory and its checkpoint: creating, validating and resuming a run."""

import hashlib
import io
import itertools
import json
import re
import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor

from must_da.config import Config, Options, format_flag
from must_da.console import UserError, format_list, is_main_process, logger
from must_da.data import ImageFiles, Problem
from must_da.files import compute_file_digest, map_in_threads, write_atomically
from must_da.models import InferenceModel, ModelCard, TrainState

FORMAT_VERSION = 2
RUNS_DIRECTORY = Path("runs")
RUN_FILES = (
    "checkpoint.pt",
    "metrics.json",
    "student.onnx",
    "predictions.csv",
    "log.csv",
    "report.png",
    "selection.csv",
)
# These options may differ on --resume. Moved data is recognized by its fingerprint.
MUTABLE_OPTIONS = ("out", "resume", "device", "workers", "compile", "data", "data_dir")

type LogRow = dict[str, float]


@dataclass
class Run:
    """The state of a run, apart from its weights."""

    options: Options  # As the user gave them.
    config: Config  # With all defaults and selected hyperparameters.
    fingerprint: str
    reasons: list[str] = field(default_factory=list)  # What was selected and why, for the user.
    selection: list[LogRow] = field(default_factory=list)  # The candidates of --select.
    log: list[LogRow] = field(default_factory=list)
    train_seconds: float = 0.0
    choose_seconds: float = 0.0
    encoding_version: int = FORMAT_VERSION  # 1 if the run started in format 1, whose table encoding it keeps.

    @property
    def is_saved(self) -> bool:
        return bool(self.config.out) and is_main_process()


class Checkpoint(TypedDict):
    """The content of checkpoint.pt."""

    format: int
    options: Options
    config: Options
    fingerprint: str
    reasons: list[str]
    selection: list[LogRow]
    log: list[LogRow]
    train_seconds: float
    choose_seconds: NotRequired[float]  # This and the next key are not in format 1.
    encoding_version: NotRequired[int]
    step: int
    teacher: dict[str, Tensor]
    student: dict[str, Tensor]
    optimizers: NotRequired[list[dict[str, Any]]]  # Only in an unfinished run.
    card: NotRequired[ModelCard]  # This and the following keys are only in a finished run.
    model: NotRequired[dict[str, Tensor]]
    domains: NotRequired[int]
    predictions: NotRequired[Tensor]


# Run directories -----------------------------------------------------------------------------------------------------


def is_finished(directory: str | Path) -> bool:
    """metrics.json is the last file that a run writes."""
    return Path(directory, "metrics.json").exists()


def find_latest_run(finished: bool) -> Path:
    checkpoints = [path for path in RUNS_DIRECTORY.glob("*/checkpoint.pt") if is_finished(path.parent) == finished]
    if not checkpoints:
        status = "finished" if finished else "unfinished"
        raise UserError(f"there is no {status} run under {RUNS_DIRECTORY}/; name the run directory")
    return max(checkpoints, key=lambda path: path.stat().st_mtime_ns).parent


def create_run_directory(target: str) -> Path:
    """Create an empty directory under runs/. Runs that start in the same second get different directories."""
    stem = re.sub(r"[^\w-]+", "_", target)[:40] + time.strftime("-%Y%m%d-%H%M%S")
    directory = RUNS_DIRECTORY / stem
    for suffix in itertools.count(2):
        try:
            directory.mkdir(parents=True)
            break
        except FileExistsError:
            directory = RUNS_DIRECTORY / f"{stem}-{suffix}"
    return directory


@contextmanager
def lock_run_directory(directory: Path) -> Iterator[None]:
    """Create and lock `directory`. This fails before training if it is not writable or another process has it."""
    from filelock import FileLock, Timeout

    lock = FileLock(directory / ".lock", blocking=False)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout as error:
        raise UserError(f"another process is training in {directory}; wait for it, or set a new --out") from error
    except OSError as error:
        raise UserError(f"cannot write to {directory} ({error.strerror}); set another --out") from error
    try:
        yield
    finally:
        with suppress(OSError):  # Windows cannot delete an open file; there, release() deletes it.
            Path(lock.lock_file).unlink()
        lock.release()


@contextmanager
def open_run_directory(options: Options, create_default: bool = False) -> Iterator[tuple[Options, Checkpoint | None]]:
    """Yield the options to train with, and the checkpoint to continue from, if --resume is set.

    create_default=True: without --out, create a directory under runs/.
    """
    options = {name: convert_to_builtin(value) for name, value in options.items()}
    if options.get("resume") and not options.get("out"):
        options["out"] = str(find_latest_run(finished=False))
    for name in ("sources", "text_column", "ignore_columns"):
        if name in options:  # From Python, one name or any sequence of names.
            options[name] = (options[name],) if isinstance(options[name], str) else tuple(options[name])
    existed = bool(options.get("out")) and Path(options["out"]).exists()
    if create_default and not options.get("out") and is_main_process():
        options["out"] = str(create_run_directory(options.get("target") or "demo"))
    if not options.get("out"):
        yield options, None
        return
    directory = Path(options["out"])
    if directory.is_file():
        raise UserError(f"--out {directory} is a file; name a directory")
    try:
        with lock_run_directory(directory) if is_main_process() else nullcontext():
            yield resolve_resume_options(options, directory)
    finally:
        if is_main_process() and not existed:
            with suppress(OSError):
                directory.rmdir()  # Succeeds only if the run failed before it wrote a file.


def convert_to_builtin(value: object) -> object:
    """Convert paths and NumPy scalars to built-in types, the only ones that torch.load(weights_only=True) reads."""
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, np.generic):
        return value.item()
    return value


def resolve_resume_options(options: Options, directory: Path) -> tuple[Options, Checkpoint | None]:
    fixed_options = {name: value for name, value in options.items() if name not in MUTABLE_OPTIONS}
    if not any((directory / name).exists() for name in RUN_FILES):
        if options.get("resume") and not fixed_options:
            raise UserError(f"{directory} has no run to resume; check --out, or repeat the run's whole command")
        return options, None  # Also after a kill before the first checkpoint: the same command starts again.
    if not options.get("resume"):
        raise UserError(f"{directory} already has a run; pass --resume to continue it, or set a new --out")
    checkpoint = read_checkpoint(directory)
    stored_options = asdict(Config()) | checkpoint["config"] | checkpoint["options"]
    conflicts = [
        f"{format_flag(name)} is {value}, but checkpoint.pt has {stored_options[name]}"
        for name, value in fixed_options.items()
        if value != stored_options[name]
    ]
    if conflicts:
        raise UserError(f"cannot resume: {format_list(conflicts)}; omit the option or set a new --out")
    # The protocol selects the data, and its default may differ from the one with which the run started.
    return {"protocol": stored_options["protocol"]} | checkpoint["options"] | options, checkpoint


# Checkpoints ---------------------------------------------------------------------------------------------------------


def compute_fingerprint(problem: Problem) -> str:
    """Return a digest of all data that training reads."""
    digest = hashlib.sha256(json.dumps([problem.classes, problem.encoding]).encode())
    for domain in (*problem.sources, problem.target):
        x = domain.x
        if isinstance(x, ImageFiles):
            arrays = [np.array(list(map_in_threads(compute_file_digest, x.paths)), "S")]
        elif x.dtype.names:  # Table rows, with float and string fields.
            fields = (x[name] for name in x.dtype.names)
            arrays = [np.frombuffer(repr(f.tolist()).encode(), np.uint8) if f.dtype == object else f for f in fields]
        elif isinstance(x, np.ndarray):
            arrays = [x]
        else:
            arrays = [x.data, x.indices, x.indptr]
        if domain.y is not None:
            arrays.append(domain.y)
        for array in arrays:
            digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def create_run(problem: Problem, options: Options, config: Config) -> Run:
    # Absolute paths let --resume work from any working directory.
    paths = {name: str(Path(options[name]).resolve()) for name in ("data", "data_dir") if options.get(name)}
    return Run(options | paths, config, compute_fingerprint(problem) if config.out else "")


def get_encoding_version(checkpoint: Checkpoint | None) -> int:
    return FORMAT_VERSION if checkpoint is None else checkpoint.get("encoding_version", 1)


def verify_fingerprint(problem: Problem, checkpoint: Checkpoint, directory: str) -> None:
    if checkpoint["fingerprint"] != compute_fingerprint(problem):
        raise UserError(f"cannot resume: the data has changed since {directory} started; restore it or set a new --out")


def restore_run(problem: Problem, options: Options, checkpoint: Checkpoint) -> Run:
    verify_fingerprint(problem, checkpoint, options["out"])
    requested = Config(**options)
    config = Config(**checkpoint["config"] | {name: getattr(requested, name) for name in MUTABLE_OPTIONS})
    if checkpoint["format"] == 1 and config.pseudo_label and config.coupled_steps:
        logger.info("This run started in release 0.1. It continues with the current loss, cross pseudo supervision.")
    return Run(
        options=checkpoint["options"],
        config=config,
        fingerprint=checkpoint["fingerprint"],
        reasons=checkpoint["reasons"],
        selection=checkpoint["selection"],
        log=checkpoint["log"],
        train_seconds=checkpoint["train_seconds"],
        choose_seconds=checkpoint.get("choose_seconds", 0.0),
        encoding_version=get_encoding_version(checkpoint),
    )


def restore_train_state(checkpoint: Checkpoint, state: TrainState) -> None:
    state.step = checkpoint["step"]
    state.teacher.load_state_dict(checkpoint["teacher"])
    state.student.load_state_dict(checkpoint["student"])
    for optimizer, stored in zip(state.optimizers, checkpoint.get("optimizers", ()), strict=False):
        # The parameter groups depend on the device, which may have changed, so only the moments are restored.
        optimizer.load_state_dict(optimizer.state_dict() | {"state": stored["state"]})
    logger.info(f"Resuming at step {state.step:,}")


def save_checkpoint(
    run: Run, state: TrainState, model: InferenceModel | None = None, predictions: np.ndarray | None = None
) -> None:
    """Save the optimizers with an unfinished run, and `model` and its predictions with a finished one."""
    content = asdict(run) | {
        "format": FORMAT_VERSION,
        "step": state.step,
        "teacher": state.teacher.state_dict(),
        "student": state.student.state_dict(),
    }
    if model is None:
        content["optimizers"] = [optimizer.state_dict() for optimizer in state.optimizers]
    else:
        content |= {"card": model.card, "model": model.state_dict(), "domains": model.network.domain_count}
        content["predictions"] = torch.tensor(predictions)
    buffer = io.BytesIO()
    torch.save(content, buffer)
    write_atomically(Path(run.config.out, "checkpoint.pt"), buffer.getbuffer())


def read_checkpoint(directory: str | Path) -> Checkpoint:
    path = Path(directory, "checkpoint.pt")
    if not path.exists():
        raise UserError(f"{directory} has no checkpoint.pt; name a run directory")
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not verify the CRCs.
            if archive.testzip() is not None:
                raise zipfile.BadZipFile
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        version = checkpoint["format"]
    except Exception as error:  # Unpickling raises many exception types.
        raise UserError(f"{path} is damaged or is not a MUST checkpoint; restore it or train again") from error
    if version > FORMAT_VERSION:
        raise UserError(f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}; upgrade MUST")
    return checkpoint
