"""What a run shows its user: the printed summary, and report.png with the curves and sample predictions."""

import io
import shlex
import sys
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from must_da.config import Config
from must_da.console import format_list, is_main_process
from must_da.data import Domain, Problem, has_images, load_dense
from must_da.files import write_atomically
from must_da.preprocessing import resize_inputs
from must_da.results import Metrics, ModelRole, Result
from must_da.runs import LogRow, Run

COLOURS = {"teacher": "#D55E00", "student": "#0072B2", "confident": "#009E73"}  # Safe for colour-blind readers.
PLOT_STYLE: Any = {
    "text.parse_math": False,  # A class name may contain `$`.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
SAMPLE_COUNT = 24


def format_domain(domain: Domain) -> str:
    if "stand-in" in domain.origin:
        return f"{domain.name} ({len(domain):,}; {domain.origin})"
    return f"{domain.name} ({len(domain):,})"


def format_problem(problem: Problem, config: Config) -> str:
    sources = format_list(map(format_domain, problem.sources), 10)
    return f"Recipe: {config.recipe}. Target: {format_domain(problem.target)}. Sources: {sources}."


def format_score(score: float | None, metric: str) -> str:
    if score is None:
        return "not scored"
    return f"{score:.2%}" if metric == "accuracy" else f"MAE {score:.4g}"


def format_summary(metrics: Metrics) -> str:
    title = f"{metrics['target']}, {metrics['recipe']} recipe"
    role = metrics["shipped"]
    if metrics["student"] is None:
        return f"{title}: exporting the {role} model; the target has no labels to score it on"
    scores = f"{role} {format_score(metrics['student'], metrics['metric'])}"
    if role == ModelRole.STUDENT:
        scores += f", teacher {format_score(metrics['teacher'], metrics['metric'])}"
    return f"{title}: {scores} ({metrics['protocol']})"


def format_command(script: str, installed_name: str) -> str:
    """Return the command that runs `script` in the same way as the current command was run."""
    current_script = Path(sys.argv[0])
    if current_script.name == "must.py":
        return f"python {shlex.quote(str(current_script.with_name(script)))}"
    return installed_name


def print_results(metrics: Metrics, demo_baselines: Mapping[str, float | None]) -> None:
    if not is_main_process():
        return
    if metrics["selection"]:
        print(f"{'lambda':>8} {'threshold':>10} {'score':>8}")
    for row in metrics["selection"]:
        print(f"{row['lambda']:8g} {row['threshold']:10g} {row['score']:8.4f}")
    print(*metrics["reasons"], format_summary(metrics), sep="\n")
    if demo_baselines:
        demo_scores = {**demo_baselines, "MUST": metrics["student"]}
        print("\n" + "".join(f"{name:>13}" for name in demo_scores))
        print("".join(f"{score:13.1%}" for score in demo_scores.values()) + "\n")
    directory = metrics["settings"]["out"]
    print(f"Trained in {metrics['train_seconds']:.0f} s. report.png and predictions.csv are in {directory}")
    print(f"Next: {format_command('export.py', 'must-export')} {shlex.quote(directory)}")
    if demo_baselines:
        print(f"Or a real benchmark: {format_command('must.py', 'must-train')} --target svhn")


def draw_curves(axes: Sequence[Any], log: Sequence[LogRow], metric: str) -> None:
    panels = {
        "loss": ("teacher_loss", "student_loss"),
        "fraction of target samples above the threshold": ("confident",),
        f"{metric} on a target sample (not used in training)": ("teacher_score", "student_score"),
    }
    for ax, (title, keys) in zip(axes, panels.items(), strict=True):
        for key in keys:
            rows = [row for row in log if key in row]
            label = key.partition("_")[0]
            if rows:
                marker = "." if len(rows) < 30 else ""
                steps = [row["step"] for row in rows]
                ax.plot(steps, [row[key] for row in rows], color=COLOURS[label], label=label, marker=marker)
        ax.set_title(title, fontsize=10)
        ax.set_xlabel("step")
        ax.set_visible(bool(ax.lines))
        if ax.lines and len(keys) > 1:
            ax.legend()


def draw_samples(axes: Sequence[Any], problem: Problem, predictions: np.ndarray) -> None:
    for ax in axes:
        ax.axis("off")
    indices = np.random.default_rng(0).permutation(len(predictions)).tolist()
    for ax, index in zip(axes, indices, strict=False):
        prediction = predictions[index]
        if problem.classes:
            ax.set_title(f"{problem.classes[prediction.argmax()][:12]} ({prediction.max():.0%})", fontsize=8)
        else:
            ax.set_title(f"{prediction[0]:.3g}", fontsize=8)
        if has_images(problem.test.x):
            ax.imshow(load_dense(resize_inputs(problem.test.x[[index]], 64))[0])
        else:
            row_number = problem.get_test_name(index).rpartition(":")[2]
            ax.text(0.5, 0.8, f"row {row_number}", ha="center", fontsize=8)


def draw_report(run: Run, problem: Problem, result: Result) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(PLOT_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently")  # Names in a script that the font lacks.
        figure = Figure(figsize=(12, 6), layout="constrained")
        figure.suptitle(format_summary(result.metrics))
        top, bottom = figure.subfigures(2, 1, squeeze=False)[:, 0]
        draw_curves(list(top.subplots(1, 3)), run.log, "accuracy" if problem.classes else "MAE")
        bottom.suptitle("predictions on the target", fontsize=10)
        draw_samples(list(bottom.subplots(2, SAMPLE_COUNT // 2).flat), problem, result.predictions)
        buffer = io.BytesIO()
        figure.savefig(buffer, format="png", dpi=100)
    write_atomically(Path(run.config.out, "report.png"), buffer.getbuffer())
