"""A trial is one training run with its scores. Finished trials are cached, so jobs resume and tables share runs."""

import hashlib
import json
import os
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

import must
from must_da.config import Config, Options
from must_da.console import logger
from must_da.files import wait_for_lock, write_atomically
from paper_figures import alternatives, baselines, datasets

type Record = dict[str, Any]

ROOT = Path(__file__).parent.parent
TRIALS_DIRECTORY = Path("figures", "trials")
TRAINING_MODULES = ("alternatives", "baselines", "datasets", "toy_data", "trials")  # Those in paper_figures/.


@dataclass(frozen=True)
class Trial:
    data: str  # A name for datasets.load_problem.
    method: str = "MUST"  # A name for baselines.create_method, an alternative, or "labelled target".
    options: Options = field(default_factory=dict)

    def get_cache_path(self) -> Path:
        """The path depends on the options and on the code, which has the defaults, and not on the machine."""
        key = json.dumps([compute_code_digest(), self.data, self.method, self.options], sort_keys=True)
        return TRIALS_DIRECTORY / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"


@cache
def compute_code_digest() -> str:
    """Return a digest of the training code, so that a result of other code is never reused."""
    paths = [*ROOT.glob("*.py"), *ROOT.glob("must_da/*.py")]
    paths += [ROOT / "paper_figures" / f"{name}.py" for name in TRAINING_MODULES]
    return hashlib.sha256("".join(path.read_text("utf-8") for path in sorted(paths)).encode()).hexdigest()[:16]


def describe_environment() -> Record:
    hardware = f"{torch.cpu.get_capabilities().get('cpu_name', 'CPU')}, {os.cpu_count()} cores"
    if torch.cuda.is_available():
        hardware = torch.cuda.get_device_name()
    return {"hardware": hardware, "torch": str(torch.__version__), "code": compute_code_digest()}


def run_trial(trial: Trial) -> Record:
    config = Config(**trial.options)
    problem = datasets.load_problem(trial.data, config)
    if trial.method in alternatives.ALTERNATIVES:
        score = alternatives.score_alternative(trial.method, problem)
        return {"metric": "accuracy" if problem.classes else "mae", "student": score}
    method_name = trial.method
    if method_name == "labelled target":
        problem = replace(problem, sources=[datasets.load_labelled_target(config)])
        method_name = "MUST"
    device = must.select_device(config.device)
    return dict(must.run_training(problem, trial.options, device, method=baselines.create_method(method_name)).metrics)


def load_or_run_trial(trial: Trial) -> Record:
    path = trial.get_cache_path()
    with wait_for_lock(path):
        if not path.exists():
            record = run_trial(trial)
            write_atomically(path, json.dumps(record).encode())
            logger.info(f"{trial}: {record['student']:.4f}")
    return json.loads(path.read_text())
