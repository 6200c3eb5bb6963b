"""MUST: coupled teacher-student training for multi-source domain adaptation (Amosy and Chechik, WACV 2022).

Given labelled samples (x, y) from K source domains and unlabelled samples z from a target domain, we want a model for
the target. One network trained on both tends to rely on features that only the sources have. MUST trains two
networks, which share no weights and interact only through their predictions on the target:

    the teacher f_θ learns the source labels          L_source  = l1(f_θ(x), y)                 Eq. 1
    the student f_φ imitates it on the target         L_student = l2(f_φ(z), f_θ(z))            Eq. 2
    the teacher is pulled towards the student         L_teacher = L_source + λ · L_student      Eq. 3

The student sees no source batch, so it can only imitate what is learnable from the target, and Eq. 3 passes that
constraint back to the teacher. The student is the model that is exported.

The paper's l2 is the squared distance (--recipe paper). The default l2 is cross pseudo supervision (Chen et al., CVPR
2021): on a strongly augmented view of z, each network learns the other's prediction for the clean z.

Shapes: N samples in a batch, C classes (1 for a regression). Line numbers refer to the paper's Algorithm 1.

    python must.py                  # the demo
    python must.py --target svhn    # the paper's hardest digits task
    python must.py --help
"""

import copy
import itertools
import os
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, distributed, nn
from torch.utils.data import DataLoader, Dataset

from must_da import benchmarks, render, report, results, runs, safeguards, user_data
from must_da.augmentation import augment_batch
from must_da.config import SOURCE_ONLY_OPTIONS, Config, DataKind, Options, parse_options
from must_da.console import UserError, create_progress_bar, get_rank, get_world_size, handle_cli_errors, logger
from must_da.data import (
    MAX_RESIDENT_BYTES,
    Domain,
    ImageFiles,
    Inputs,
    Problem,
    compute_metric,
    concatenate_domains,
    load_dense,
    sample_domain,
    split_sources,
)
from must_da.defaults import resolve_config
from must_da.models import (
    TARGET,
    TrainState,
    compute_prediction,
    convert_input,
    create_train_state,
    estimate_target_statistics,
    initialize_student,
    predict_outputs,
    recalibrate_batch_norm,
    set_learning_rate,
)
from must_da.monitor import Monitor
from must_da.preprocessing import preprocess_problem
from must_da.results import load_result as load_result  # Public, beside `fit`.

# ---------------------------------------------------------------------------------------------------------------------
# The losses. A network's output is logits (N, C), or values (N, 1) for a regression.


class Batch(NamedTuple):
    source: int  # The index of the source domain of x and y.
    x: Tensor  # Source samples, (N, 3, H, W) or (N, D).
    y: Tensor  # Their labels, (N,).
    z: Tensor  # Target samples without augmentation. Empty during the warm-up.
    z_strong: Tensor  # A strongly augmented view of z, or z itself if config.strong_views is False.


class Losses(NamedTuple):
    teacher: Tensor  # L_teacher, which the teacher's weights θ minimize.
    student: Tensor  # L_student, which the student's weights φ minimize.
    confident: Tensor  # The fraction of the target batch that passes the threshold. Only logged.


# A method is a function of this type. Pass your own to `fit`; paper_figures/baselines.py has examples.
type LossFunction = Callable[[nn.Module, nn.Module, Batch, Config], Losses]


def compute_supervised_loss(output: Tensor, label: Tensor) -> Tensor:
    """Return the paper's l1 for each sample, (N,): cross-entropy, or a regression's absolute error."""
    if output.shape[1] == 1:
        return (output[:, 0] - label).abs()
    return F.cross_entropy(output, label, reduction="none")


def source_loss(output: Tensor, y: Tensor) -> Tensor:
    """Eq. 1, on a batch from one source."""
    return compute_supervised_loss(output, y).mean()


def student_loss(student_output: Tensor, teacher_output: Tensor, mask: Tensor) -> Tensor:
    """Eq. 2 with the paper's l2: the squared distance between the two predictions, where mask (N,) is 1.

    Multiplying by the mask, instead of indexing with it, keeps shapes static and gives zero for an empty mask.
    """
    difference = compute_prediction(student_output) - compute_prediction(teacher_output)  # (N, C)
    return (mask * difference.square().sum(dim=1)).mean()


def pseudo_label_loss(output: Tensor, pseudo_label: Tensor, mask: Tensor) -> Tensor:
    """One direction of cross pseudo supervision: l1 against the other network's pseudo-labels, where mask is 1."""
    return (mask * compute_supervised_loss(output, pseudo_label)).mean()


def pseudo_labels(output: Tensor, config: Config) -> tuple[Tensor, Tensor]:
    """Return sharpened probabilities (N, C), and a mask (N,) that is 1 where the confidence reaches C_th."""
    if output.shape[1] == 1:  # A regression has no confidence.
        return output[:, 0], torch.ones_like(output[:, 0])
    confidence = output.softmax(dim=1).amax(dim=1)
    mask = (confidence >= config.threshold).float()
    return (output / config.temperature).softmax(dim=1), mask


def source_only_losses(teacher: nn.Module, student: nn.Module, batch: Batch, config: Config) -> Losses:
    """Eq. 1 alone: the warm-up, and the baseline without adaptation."""
    l_source = source_loss(teacher(batch.x, batch.source), batch.y)
    zero = torch.zeros_like(l_source)
    return Losses(teacher=l_source, student=zero, confident=zero)


def label_target(network: nn.Module, batch: Batch, config: Config) -> tuple[Tensor, Tensor]:
    """Return the network's pseudo-labels and mask for the clean target samples. No gradient flows through them."""
    with torch.no_grad():
        # use_running_stats=True: normalize z with the statistics of z_strong, on which the weights are trained.
        return pseudo_labels(network(batch.z, TARGET, use_running_stats=True), config)


def must_losses(teacher: nn.Module, student: nn.Module, batch: Batch, config: Config) -> Losses:
    """Lines 5, 7 and 9. A network's second argument selects the batch norm statistics of a domain."""
    l_source = source_loss(teacher(batch.x, batch.source), batch.y)  # Line 5, Eq. 1.

    # Line 7, Eq. 2. L_student depends on both networks. It is computed as one term for each, in which the other
    # network is a constant: l_student has the gradient of L_student for φ, and l_coupling has its gradient for θ.
    f_theta = teacher(batch.z_strong, TARGET)  # (N, C)
    f_phi = student(batch.z_strong, TARGET)
    if config.pseudo_label > 0:
        teacher_label, mask = label_target(teacher, batch, config)
        student_label, student_mask = label_target(student, batch, config)
        l_student = config.pseudo_label * pseudo_label_loss(f_phi, teacher_label, mask)
        l_coupling = config.pseudo_label * pseudo_label_loss(f_theta, student_label, student_mask)
    else:
        _, mask = pseudo_labels(f_theta.detach(), config)
        l_student = student_loss(f_phi, f_theta.detach(), mask)
        l_coupling = student_loss(f_phi.detach(), f_theta, mask)

    l_teacher = l_source + config.lam * l_coupling  # Line 9, Eq. 3.
    return Losses(teacher=l_teacher, student=l_student, confident=mask.mean())


# ---------------------------------------------------------------------------------------------------------------------
# Batch sampling. A batch is a function of the seed and the step, so a resumed run repeats an uninterrupted one.


class BatchDataset(Dataset[tuple[int, Tensor, Tensor, Tensor]]):
    """Item `step` is (source, x, y, z): a random source, a batch of it, and a batch of the target."""

    def __init__(self, problem: Problem, config: Config, device: torch.device) -> None:
        sources = problem.sources if config.domain_statistics else [concatenate_domains(problem.sources)]
        self.config = config
        self.inputs = [domain.x for domain in (*sources, problem.target)]
        self.labels = [source.y for source in sources]
        if not problem.classes:
            mean, scale = problem.compute_label_scaling()
            self.labels = [((y - mean) / scale).astype(np.float32) for y in self.labels]
        self.is_on_disk = isinstance(problem.target.x, ImageFiles)
        if device.type != "cpu" and not self.is_on_disk:
            byte_count = sum(np.prod(x.shape) * x.dtype.itemsize for x in self.inputs)
            if byte_count <= MAX_RESIDENT_BYTES:  # Copy the data to the GPU once, instead of in every step.
                self.inputs = [torch.from_numpy(load_dense(x)).to(device) for x in self.inputs]
                self.labels = [torch.from_numpy(y).to(device) for y in self.labels]

    def __getitem__(self, step: int) -> tuple[int, Tensor, Tensor, Tensor]:
        shared_rng = np.random.default_rng([self.config.seed, step])  # The same in all processes under torchrun.
        rng = np.random.default_rng([self.config.seed, step, 1 + get_rank()])
        source = int(shared_rng.integers(len(self.labels)))  # Line 3.
        indices = rng.integers(len(self.labels[source]), size=self.config.batch_size)  # Line 4.
        x = gather_rows(self.inputs[source], indices)
        y = gather_rows(self.labels[source], indices)
        if step < self.config.warmup_steps:
            return source, x, y, x[:0]
        indices = rng.integers(self.inputs[TARGET].shape[0], size=self.config.batch_size)  # Line 6.
        return source, x, y, gather_rows(self.inputs[TARGET], indices)


def gather_rows(x: Inputs, indices: np.ndarray) -> Tensor:
    if isinstance(x, Tensor):
        return x.index_select(0, torch.from_numpy(indices).to(x.device, non_blocking=True))
    return torch.from_numpy(load_dense(x[indices]))


def batches(problem: Problem, config: Config, device: torch.device, start: int = 0) -> Iterator[Batch]:
    """Yield the batches from step `start` on, before augmentation, and seed torch for each step."""
    dataset = BatchDataset(problem, config, device)
    steps = range(start, config.steps)
    items: Any = (dataset[step] for step in steps)
    if dataset.is_on_disk:
        items = DataLoader(dataset, None, sampler=steps, num_workers=config.workers, pin_memory=device.type == "cuda")
    set_seed = torch.cuda.manual_seed if device.type == "cuda" else torch.default_generator.manual_seed
    for step, (source, *tensors) in zip(steps, items, strict=True):
        set_seed(int(np.random.default_rng([config.seed, step, 1 + get_rank(), 1]).integers(2**32)))
        x, y, z = (tensor.to(device, non_blocking=True) for tensor in tensors)
        z = convert_input(z)
        yield Batch(source, convert_input(x), y, z, z_strong=z)


def create_views(batch: Batch, config: Config) -> Batch:
    """Augment the source samples, and create the strong view of the target samples."""
    if config.strong_views and len(batch.z) > 0:
        batch = batch._replace(z_strong=augment_batch(batch.z, config, strong=True))
    return batch._replace(x=augment_batch(batch.x, config))


# ---------------------------------------------------------------------------------------------------------------------
# The step and the loop


def update(state: TrainState, losses: Losses) -> None:
    """Lines 8 and 10. Each loss reaches only its own network, so one backward pass computes both gradients."""
    (losses.student + losses.teacher).backward()
    for optimizer in state.student_optimizers:  # Line 8: update φ to minimize L_student.
        optimizer.step()
        optimizer.zero_grad()
    for optimizer in state.teacher_optimizers:  # Line 10: update θ to minimize L_teacher.
        optimizer.step()
        optimizer.zero_grad()


def train(state: TrainState, problem: Problem, config: Config, method: LossFunction = must_losses) -> Iterator[Losses]:
    """Run Algorithm 1 from state.step on, and yield the losses after each step.

    A randomly initialized student can deadlock: it lowers the teacher's confidence, and learns only from samples
    above C_th. So the teacher first trains alone for config.warmup_steps, and the student starts as its copy.

    The losses stay on the device, because reading a value would synchronize the host with the GPU.
    """
    teacher = wrap_ddp(state.teacher, state.is_user_module)
    student = wrap_ddp(state.student, state.is_user_module)
    # With --compile, a GPU replays each of these as one CUDA graph, instead of launching many small kernels.
    augment = torch.compile(create_views, mode="reduce-overhead", disable=not config.compile)
    method = torch.compile(method, mode="reduce-overhead", disable=not config.compile)

    for batch in batches(problem, config, state.device, start=state.step):  # Lines 2, 3, 4 and 6.
        if config.compile:  # The graphs may now reuse the memory of the previous step.
            torch.compiler.cudagraph_mark_step_begin()
        set_learning_rate(state, config)
        compute_losses = source_only_losses if state.step < config.warmup_steps else method
        losses = compute_losses(teacher, student, augment(batch, config), config)  # Lines 5, 7 and 9.
        update(state, losses)  # Lines 8 and 10.
        state.step += 1

        if state.step in (config.warmup_steps, config.steps):
            recalibrate_batch_norm(state.teacher, problem)
        if state.step == config.warmup_steps:
            initialize_student(state, problem)
        if state.step == config.steps:
            recalibrate_batch_norm(state.student, problem)
        yield losses


def train_new_state(
    problem: Problem,
    config: Config,
    device: torch.device,
    module: nn.Module | None = None,
    method: LossFunction = must_losses,
) -> TrainState:
    """Train from step 0 to the end, without logging or checkpoints. Validation uses this for its trial runs."""
    state = create_train_state(problem, config, device, module)
    for _ in train(state, problem, config, method):
        pass
    return state


# ---------------------------------------------------------------------------------------------------------------------
# The device


def has_usable_gpu() -> bool:
    """Run one kernel, because torch also lists a GPU for whose architecture it has no kernels."""
    if not torch.cuda.is_available():
        return False
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))
        try:
            torch.ones(1, device="cuda").item()
        except RuntimeError as error:
            logger.info(f"PyTorch cannot use the {torch.cuda.get_device_name()}: {str(error).splitlines()[0]}")
            return False
    return True


def select_device(name: str) -> torch.device:
    """Return the device for --device. Under torchrun, each process takes its own GPU and joins the process group."""
    if name in ("auto", "cuda") and has_usable_gpu():
        device = torch.device("cuda", torch.cuda.current_device())
    elif name in ("auto", "cpu"):
        device = torch.device("cpu")
    elif name == "mps" and torch.backends.mps.is_available():
        device = torch.device("mps")
    else:
        raise UserError(f"--device {name} is not available to PyTorch on this machine; use --device cpu")
    if get_world_size() > 1 and not distributed.is_initialized():
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    logger.info(f"Device: {torch.cuda.get_device_name(device) if device.type == 'cuda' else device.type}")
    return device


def wrap_ddp(network: nn.Module, may_have_unused_parameters: bool) -> nn.Module:
    """Under torchrun, wrap `network` so that its gradients are averaged over all processes."""
    if not distributed.is_initialized():
        return network
    return nn.parallel.DistributedDataParallel(
        network, forward_sync_buffers=False, find_unused_parameters=may_have_unused_parameters
    )


# ---------------------------------------------------------------------------------------------------------------------
# Selection of λ and C_th without target labels (--select)


def score_reverse_validation(
    state: TrainState, problem: Problem, config: Config, train_trial: safeguards.TrainFunction, validation: Domain
) -> float | None:
    """Section 2: label the target with the student, adapt back to the sources, and score on held-out source samples."""
    predictions = predict_outputs(state.get_final_network(config), problem.target.x, problem)
    labels = predictions.argmax(axis=1) if problem.classes else predictions[:, 0]
    reverse_source = replace(problem.target, y=labels)
    reverse_target = concatenate_domains(problem.sources).drop_labels()
    reverse_problem = replace(problem, sources=[reverse_source], target=reverse_target)
    reverse_network = train_trial(reverse_problem, config).get_final_network(config)
    return compute_metric(predict_outputs(reverse_network, validation.x, reverse_problem), validation.y)


def score_student_on_sources(state: TrainState, problem: Problem) -> float:
    """Section 5.2. The student has seen no source, so a copy of it estimates each source's statistics first."""
    student = copy.deepcopy(state.student)
    scores = []
    for source in problem.sources:
        sample = sample_domain(source, safeguards.MAX_VALIDATION_ROWS, np.random.default_rng(0))
        estimate_target_statistics(student, sample.x)
        scores.append(compute_metric(predict_outputs(student, sample.x, problem), sample.y))
    return float(np.array(scores, float).mean())


def select_hyperparameters(problem: Problem, run: runs.Run, train_trial: safeguards.TrainFunction) -> None:
    """Score the paper's grid (sections 5.1 and 5.2), and store the best λ and C_th in run.config."""
    config = run.config
    if not config.coupled_steps:
        run.reasons.append("--select had nothing to choose: this run has no coupled steps.")
        return
    lambdas, thresholds = [0.25, 0.5], [0.25, 0.5, 0.95]
    if problem.kind in (DataKind.TEXT, DataKind.BAG_OF_WORDS, DataKind.TABLE, DataKind.FEATURES):
        lambdas, thresholds = [0.25, 0.5, 1.0], [0.6, 0.9]
    if "lam" in run.options:
        lambdas = [config.lam]
    if "threshold" in run.options or not problem.classes:
        thresholds = [config.threshold]

    training_split, validation = split_sources(problem, config.seed)
    with create_progress_bar("Selecting lambda and C_th", len(lambdas) * len(thresholds)) as progress_bar:
        for lam, threshold in itertools.product(lambdas, thresholds):
            candidate = replace(config, lam=lam, threshold=threshold)
            if config.select == "reverse":
                state = train_trial(training_split, candidate)
                score = score_reverse_validation(state, training_split, candidate, train_trial, validation)
            else:
                score = score_student_on_sources(train_trial(problem, candidate), problem)
            run.selection.append({"lambda": lam, "threshold": threshold, "score": score or 0.0})
            progress_bar.update()

    select_best = max if problem.classes else min  # The score is an accuracy or an error.
    best = select_best(run.selection, key=lambda row: row["score"])
    run.config = replace(config, lam=best["lambda"], threshold=best["threshold"])
    run.reasons.append(f"Chose lambda {best['lambda']} and threshold {best['threshold']} by --select {config.select}.")


# ---------------------------------------------------------------------------------------------------------------------
# A whole run, and its two entry points


def run_training(
    raw_problem: Problem,
    options: Options,
    device: torch.device,
    module: nn.Module | None = None,
    method: LossFunction = must_losses,
    checkpoint: runs.Checkpoint | None = None,
) -> results.Result:
    """Train on raw_problem, or continue from `checkpoint`. A run directory is written if options has `out`."""
    # 1. Resolve the config, and preprocess the inputs.
    if checkpoint is None:
        run = runs.create_run(raw_problem, options, resolve_config(raw_problem, options, device, module))
    else:
        run = runs.restore_run(raw_problem, options, checkpoint)
    logger.info(report.format_problem(raw_problem, run.config))
    problem, front = preprocess_problem(raw_problem, run.config, device, module)

    # 2. Select hyperparameters with trial runs, which see no target labels.
    start_time = time.perf_counter()
    train_trial = partial(train_new_state, device=device, module=module, method=method)
    if checkpoint is None:
        safeguards.apply_safeguards(raw_problem, problem, run, train_trial, device, module)
        if run.config.select != "no":
            select_hyperparameters(problem, run, train_trial)
    run.choose_seconds += time.perf_counter() - start_time

    # 3. Create or restore the state, and train. The monitor logs and writes periodic checkpoints.
    state = create_train_state(problem, run.config, device, module)
    if checkpoint is not None:
        runs.restore_train_state(checkpoint, state)
    with Monitor(run, state, problem) as monitor:
        for losses in train(state, problem, run.config, method):
            monitor.record(losses)

    # 4. Check the student, score the model to export, and save it.
    role, reasons = safeguards.select_export_model(state, problem, run.config)
    run.reasons += [reason for reason in reasons if reason not in run.reasons]
    result = results.evaluate_run(run, state, role, front, raw_problem, problem, module)
    if run.is_saved:
        report.draw_report(run, raw_problem, result)
        results.save_result(run, state, raw_problem, result)
    return result


def fit(
    sources: Sequence[Domain],
    target: Domain,
    network: nn.Module | None = None,
    method: LossFunction | None = None,
    **options: Any,
) -> results.Result:
    """Adapt to `target`, with the command's defaults and safeguards. `options` are the fields of Config.

    `network` is any module with ordinary batch norm; it is copied, not changed. Target labels are only scored.
    """
    if method is not None:  # Validation could select a strategy that never calls it.
        options.setdefault("rehearse", False)
    with runs.open_run_directory(options) as (options, checkpoint):
        config = Config(**options)
        problem = user_data.load_arrays(sources, target, config, has_module=network is not None)
        result = run_training(
            problem, options, select_device(config.device), network, method or must_losses, checkpoint
        )
    logger.info("\n".join([*result.metrics["reasons"], report.format_summary(result.metrics)]))
    return result


def load_problem(config: Config, checkpoint: runs.Checkpoint | None) -> Problem:
    """Load the user's data, a benchmark, or the demo."""
    if config.data:
        return user_data.load_problem(config, use_format1=runs.get_encoding_version(checkpoint) == 1)
    if config.target:
        return benchmarks.load_problem(config)
    if config.sources or config.task == "regression":
        raise UserError("the demo has fixed domains and classes; name a --target")
    return render.demo()


def score_demo_baselines(problem: Problem, settings: Options, device: torch.device) -> dict[str, float | None]:
    """Train without adaptation, and without the coupling of Eq. 3, with otherwise the same `settings`."""
    scores = {}
    for name, changes in (("source-only", SOURCE_ONLY_OPTIONS), ("lambda = 0", {"lam": 0.0})):
        logger.info(f"Training the baseline: {name}")
        result = run_training(problem, settings | changes | {"out": "", "select": "no"}, device)
        scores[name] = result.metrics["student"]
    return scores


@handle_cli_errors
def main() -> None:
    torch.set_flush_denormal(True)  # Denormal gradients slow a CPU several times.
    with runs.open_run_directory(parse_options(), create_default=True) as (options, checkpoint):
        config = Config(**options)
        device = select_device(config.device)
        problem = load_problem(config, checkpoint)
        if checkpoint is not None and runs.is_finished(config.out):
            runs.verify_fingerprint(problem, checkpoint, config.out)
            print(f"{config.out} is already finished. {report.format_summary(results.read_metrics(config.out))}")
        else:
            metrics = run_training(problem, options, device, checkpoint=checkpoint).metrics
            baselines = {}
            if problem.kind == DataKind.DEMO and config.recipe != "source-only":
                baselines = score_demo_baselines(problem, metrics["settings"], device)
            report.print_results(metrics, baselines)
    if distributed.is_initialized():
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
