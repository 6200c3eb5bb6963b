"""Run an experiment, write its measurements to a JSON file, and draw its figure or table from that file."""

import json
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import matplotlib
import torch
from matplotlib.figure import Figure

from must_da.config import Options
from must_da.console import ArgumentParser, UserError, handle_cli_errors
from must_da.files import write_atomically
from must_da.report import PLOT_STYLE
from paper_figures import drawing, experiments, score_tables, speed
from paper_figures.trials import ROOT, Record, describe_environment

PUBLISHED_DIRECTORY = ROOT / "paper_figures" / "results"
QUICK_OPTIONS: Options = {"steps": 20}


class Experiment(NamedTuple):
    measure: Callable[[Options], Record] | None  # None for an illustration. The argument overrides options.
    render: Callable[..., Figure | str]  # Returns a figure or a Markdown table.


def list_experiments() -> dict[str, Experiment]:
    tables = score_tables.TABLES | score_tables.DOMAINNET_TABLES
    return {
        "diagram": Experiment(None, drawing.draw_diagram),
        "figure2": Experiment(partial(experiments.measure_boundaries, "figure2"), drawing.draw_boundaries),
        "figure3": Experiment(experiments.measure_adversarial_flips, drawing.draw_adversarial_flips),
        "figure4": Experiment(None, drawing.draw_patched_digits),
        "figure5": Experiment(partial(experiments.measure_boundaries, "figure5"), drawing.draw_boundaries),
        "figure6": Experiment(experiments.measure_dynamics, drawing.draw_dynamics),
        **{
            name: Experiment(partial(score_tables.measure_table, table), score_tables.format_table)
            for name, table in tables.items()
        },
        "speed": Experiment(speed.measure_cpu, speed.format_table),
        "gpu": Experiment(speed.measure_gpu, speed.format_table),
    }


def save_measurements(path: Path, measurements: Record) -> None:
    """Write compact JSON, with floats rounded to five significant digits."""
    text = json.dumps({"generated_by": f"python -m paper_figures {path.stem}"} | describe_environment() | measurements)
    rounded = json.loads(text, parse_float=lambda number: float(f"{float(number):.5g}"))
    write_atomically(path, (json.dumps(rounded, ensure_ascii=False, separators=(",", ":")) + "\n").encode())


def insert_table(name: str, table: str, directory: Path = ROOT / "docs") -> None:
    """Replace the text between `<!-- name -->` and `<!-- end -->` in each page of `directory`."""
    start_marker = f"<!-- {name} -->"
    end_marker = "<!-- end -->"
    block = f"{start_marker}\n\n{table}\n{end_marker}"
    for page in directory.glob("*.md"):
        text = re.sub(f"(?s){start_marker}.*?{end_marker}", lambda _: block, page.read_text("utf-8"))
        page.write_text(text, "utf-8")


@handle_cli_errors
def main() -> None:
    catalogue = list_experiments()
    parser = ArgumentParser(prog="python -m paper_figures", description="Reproduce figures and tables, into figures/.")
    parser.add_argument(
        "names", nargs="+", choices=["all", *catalogue], help="gpu: the CUDA tests, then timings, which are published"
    )
    parser.add_argument("--data-dir", help="the directory of the data sets; also set by MUST_DATA")
    parser.add_argument("--quick", action="store_true", help="one seed and 20 steps, into figures/quick/")
    parser.add_argument("--redraw", action="store_true", help="train nothing: draw from the committed measurements")
    parser.add_argument("--publish", action="store_true", help="update the committed results and the docs' tables")
    arguments = parser.parse_args()
    if arguments.publish and arguments.quick:
        raise UserError("--quick results cannot be published; omit --quick or --publish")
    arguments.publish |= arguments.names == ["gpu"] and not (arguments.quick or arguments.redraw)
    if arguments.data_dir:
        os.environ["MUST_DATA"] = arguments.data_dir
    torch.set_flush_denormal(True)

    names = arguments.names
    if "all" in names:
        names = [name for name in catalogue if name not in ("gpu", *score_tables.DOMAINNET_TABLES)]
    output_directory = Path("figures", "quick") if arguments.quick else Path("figures")
    if arguments.publish:
        output_directory = PUBLISHED_DIRECTORY
    output_directory.mkdir(parents=True, exist_ok=True)

    for name in names:
        measure, render = catalogue[name]
        if measure is not None:
            path = (PUBLISHED_DIRECTORY if arguments.redraw else output_directory) / f"{name}.json"
            if not arguments.redraw:
                save_measurements(path, measure(QUICK_OPTIONS if arguments.quick else {}))
            render = partial(render, json.loads(path.read_text("utf-8")))
        with matplotlib.rc_context(PLOT_STYLE | {"text.parse_math": True}):
            output = render()
            if isinstance(output, Figure):
                output.savefig(output_directory / f"{name}.png", dpi=110)
                print(f"{name}: {output_directory / name}.png")
                continue
        print(f"{name}:\n\n{output}")
        if arguments.publish:
            insert_table(name, output)


if __name__ == "__main__":
    main()
