"""The figures, each drawn from the measurements of experiments.py."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from must_da.config import Config
from must_da.report import COLOURS
from paper_figures import toy_data
from paper_figures.trials import Record

ORANGE, BLUE, GREEN = COLOURS.values()
GREY = "#777777"
PINK = "#CC79A7"


def create_figure(rows: int, columns: int, height: float, width: float = 9, **sharing: Any) -> tuple[Figure, Any]:
    figure = Figure(figsize=(width, height), layout="constrained")
    return figure, figure.subplots(rows, columns, **sharing)


def draw_boundaries(result: Record) -> Figure:
    panel_count = len(result["panels"])
    figure, axes = create_figure(2, panel_count // 2, height=7, width=1.5 * panel_count, sharex=True, sharey=True)
    source = np.array(result["source"])
    target = np.array(result["target"])
    for ax, panel in zip(axes.flat, result["panels"], strict=True):
        ax.scatter(*source[0::2].T, s=9, color=ORANGE, marker="x", linewidths=0.7, label="source, class 0")
        ax.scatter(*source[1::2].T, s=7, color=BLUE, label="source, class 1")
        ax.scatter(*target.T, s=5, color="#AAAAAA", label="target")
        for run in panel["runs"]:
            for line in run["lines"]:
                ax.plot(*np.array(line).T, color="black", alpha=0.35, linewidth=0.8)
        accuracy = np.mean([run["accuracy"] for run in panel["runs"]])
        margin = np.mean([run["margin"] for run in panel["runs"]])
        ax.set_title(f"{panel['title']}\ntarget accuracy {accuracy:.0%}, margin {margin:.2f}", fontsize=10)
        ax.set(xlabel="feature 1", ylabel="feature 2", xlim=(-3.3, 3.3), ylim=(-3.3, 3.3))
        ax.label_outer()
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3, markerscale=2)
    return figure


def draw_adversarial_flips(result: Record) -> Figure:
    figure, ax = create_figure(1, 1, height=3.4, width=6)
    for (recipe, curve), colour, marker in zip(result["curves"].items(), (GREY, ORANGE, BLUE), "s^o", strict=True):
        ax.plot(result["epsilons"], 100 * np.array(curve["flipped"]), color=colour, marker=marker, label=recipe)
    ax.set(xlabel="size of the adversarial step (grey levels)", ylabel="SVHN predictions that flip (%)")
    ax.legend()
    return figure


def draw_patched_digits() -> Figure:
    problem = toy_data.create_patched_mnist(Config())
    figure, axes = create_figure(2, 10, height=2)
    for row, domain, name in zip(axes, (problem.sources[0], problem.test), ("source", "target"), strict=True):
        for digit, ax in enumerate(row):
            ax.imshow(domain.x[domain.y == digit][0])
            ax.set(xticks=[], yticks=[])
        row[0].set_ylabel(name)
    return figure


def draw_dynamics(result: Record) -> Figure:
    figure, axes = create_figure(2, 2, height=5.4, sharex=True, sharey="row")
    percentage_curves = [
        ("teacher_score", "teacher's accuracy", ORANGE, "-"),
        ("student_score", "student's accuracy", BLUE, "--"),
        ("confident", "above the threshold", GREEN, ":"),
        ("reverse", "reverse validation", PINK, "o"),
    ]
    loss_curves = [("teacher_loss", "teacher", ORANGE, "-"), ("student_loss", "student", BLUE, "--")]
    for column, (title, run) in zip(axes.T, result["runs"].items(), strict=True):
        for ax, curves, scale in zip(column, (percentage_curves, loss_curves), (100, 1), strict=True):
            for key, label, colour, style in curves:
                points = np.array([(row["step"], scale * row[key]) for row in run["log"] if key in row])
                ax.plot(*points.T, style, color=colour, label=label)
        column[0].set_title(title, fontsize=10)
        column[1].set_xlabel("step")
    axes[0, 0].set_ylabel("per cent")
    axes[1, 0].set_ylabel("loss")
    axes[1, 0].legend()
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    return figure


def draw_diagram() -> Figure:
    figure, ax = create_figure(1, 1, height=2.9)
    ax.set(xlim=(0, 10), ylim=(0, 3.2))
    ax.axis("off")
    boxes = [
        (1.1, 2.6, "source domains\nwith labels", GREY),
        (1.1, 0.6, "target domain\nwithout labels", GREY),
        (5, 2.6, "teacher  $f_θ$", ORANGE),
        (5, 0.6, "student  $f_φ$", BLUE),
        (8.9, 0.6, "student.onnx", GREEN),
    ]
    for x, y, text, colour in boxes:
        border = {"boxstyle": "round,pad=0.55", "fc": "white", "ec": colour, "lw": 2}
        ax.text(x, y, text, ha="center", va="center", fontsize=11, bbox=border)
    arrows = [
        ((2.05, 2.6), (4.25, 2.6), GREY),
        ((2.05, 0.6), (4.25, 0.6), GREY),
        ((2.05, 0.85), (4.25, 2.35), GREY),
        ((5.75, 0.6), (8.05, 0.6), GREY),
        ((4.85, 2.25), (4.85, 0.95), ORANGE),
        ((5.15, 0.95), (5.15, 2.25), BLUE),
    ]
    for start, end, colour in arrows:
        ax.annotate("", end, start, arrowprops={"arrowstyle": "-|>", "color": colour, "lw": 1.8})
    ax.text(3.15, 2.72, "learn the labels (Eq. 1)", ha="center")
    ax.text(4.7, 1.25, "imitate the teacher\n(Eq. 2)", ha="right", va="center", color=ORANGE)
    ax.text(5.3, 1.75, "stay close to what the student\ncan learn, with weight λ (Eq. 3)", va="center", color=BLUE)
    ax.text(6.9, 0.72, "export", ha="center")
    return figure
