"""Observes the training loop: the progress bar, the log, periodic checkpoints and the divergence check."""

import copy
import time
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from must_da import runs
from must_da.console import UserError, create_progress_bar, logger
from must_da.data import Problem, compute_metric, is_labelled
from must_da.models import MultiDomainNetwork, TrainState, estimate_target_statistics, predict_outputs

CHECKPOINT_INTERVAL_SECONDS = 10
MIN_TRAIN_TO_SAVE_RATIO = 30  # Train at least this many times as long as a checkpoint takes to write.
CURVE_SAMPLE_COUNT = 256


def score_on_target_sample(network: MultiDomainNetwork, problem: Problem) -> float | None:
    """Score a copy of `network` for a diagnostic plot. Training is identical with and without target labels."""
    if problem.test.y is None or not is_labelled(problem.test.y).any():
        return None
    labelled_indices = np.flatnonzero(is_labelled(problem.test.y))
    sample = problem.test.select_rows(np.random.default_rng(0).permutation(labelled_indices)[:CURVE_SAMPLE_COUNT])
    network = copy.deepcopy(network)
    estimate_target_statistics(network, sample.x)
    return compute_metric(predict_outputs(network, sample.x, problem), sample.y)


class Monitor:
    """A context manager around the loop. It reads values from the device only when a log row is due."""

    def __init__(self, run: runs.Run, state: TrainState, problem: Problem) -> None:
        self.run = run
        self.state = state
        self.problem = problem
        steps = run.config.steps
        self.log_interval = int(np.clip(steps // 100, 1, 50))
        rows_between_scores = max(5, 100 // self.log_interval, steps // self.log_interval // 20)
        self.score_interval = self.log_interval * rows_between_scores
        self.pending_losses: list[Tensor] = []

    def __enter__(self) -> Self:
        if self.run.is_saved and self.state.step == 0:
            runs.save_checkpoint(self.run, self.state)
        self.progress_bar = create_progress_bar("Training", self.run.config.steps, self.state.step, leave=True)
        self.start_time = time.perf_counter()
        self.next_save_time = self.start_time + CHECKPOINT_INTERVAL_SECONDS
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        self.progress_bar.close()
        if exception_type is KeyboardInterrupt and self.run.is_saved:
            logger.info(
                f"Interrupted. To continue from the last checkpoint, pass: --resume --out {self.run.config.out}"
            )

    def record(self, losses: Sequence[Tensor]) -> None:
        step = self.state.step
        is_last_step = step == self.run.config.steps
        self.pending_losses.append(torch.stack(list(losses)).detach())
        self.progress_bar.update()
        if step % self.log_interval != 0 and not is_last_step:
            return
        row = self.average_pending_losses()
        self.run.train_seconds += time.perf_counter() - self.start_time
        self.run.log.append(row)
        if self.run.is_saved:
            if step % self.score_interval == 0 or is_last_step:
                row |= self.score_networks()
            self.save_checkpoint_if_due()
        self.start_time = time.perf_counter()

    def average_pending_losses(self) -> runs.LogRow:
        teacher_loss, student_loss, confident = torch.stack(self.pending_losses).mean(dim=0).tolist()  # Synchronizes.
        self.pending_losses.clear()
        for name, loss in (("teacher", teacher_loss), ("student", student_loss)):
            if not np.isfinite(loss):
                raise UserError(
                    f"the {name}'s loss is not finite at step {self.state.step}: training diverged at "
                    f"--lr {self.run.config.lr:g}; start a new run with a lower --lr"
                )
        status = f"teacher {teacher_loss:.3f}, student {student_loss:.3f}, confident {confident:.0%}"
        self.progress_bar.set_postfix_str(status, refresh=False)
        return dict(step=self.state.step, teacher_loss=teacher_loss, student_loss=student_loss, confident=confident)

    def score_networks(self) -> runs.LogRow:
        scores = {"teacher_score": score_on_target_sample(self.state.teacher, self.problem)}
        if self.state.step > self.run.config.warmup_steps:
            scores["student_score"] = score_on_target_sample(self.state.student, self.problem)
        return {name: score for name, score in scores.items() if score is not None}

    def save_checkpoint_if_due(self) -> None:
        now = time.perf_counter()
        if now > self.next_save_time:
            runs.save_checkpoint(self.run, self.state)
            save_seconds = time.perf_counter() - now
            self.next_save_time = now + max(CHECKPOINT_INTERVAL_SECONDS, MIN_TRAIN_TO_SAVE_RATIO * save_seconds)
