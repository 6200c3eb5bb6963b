"""User-facing errors, logging and progress bars. Results go to stdout; everything here goes to stderr."""

import argparse
import functools
import io
import logging
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any, NoReturn


class UserError(Exception):
    """Invalid input or options. The message states the cause and the remedy in one line."""


class ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see --help)")


def get_rank() -> int:
    """Return this process's index under torchrun, or 0."""
    return int(os.environ.get("RANK", 0))


def get_world_size() -> int:
    """Return the number of processes under torchrun, or 1."""
    return int(os.environ.get("WORLD_SIZE", 1))


def is_main_process() -> bool:
    """Only the main process logs and writes the run directory."""
    return get_rank() == 0


class StderrHandler(logging.Handler):
    """Write to the current sys.stderr, which a notebook or a test may replace after import."""

    def emit(self, record: logging.LogRecord) -> None:
        if is_main_process():
            print(self.format(record), file=sys.stderr)


logger = logging.getLogger("must_da")
logger.setLevel(logging.INFO)
logger.addHandler(StderrHandler())
logger.propagate = False


def create_progress_bar(title: str, total: int, initial: int = 0, leave: bool = False) -> Any:
    """Create a tqdm bar. With leave=False it appears only after one second, and is erased at the end."""
    from tqdm import tqdm

    refresh_seconds = 0.2 if sys.stderr.isatty() else 10  # A long interval keeps log files short.
    return tqdm(
        desc=title,
        total=total,
        initial=initial,
        leave=leave,
        mininterval=refresh_seconds,
        delay=0 if leave else 1,
        disable=not is_main_process(),
    )


def format_list(items: Iterable[object], max_items: int = 30) -> str:
    names = [str(item) for item in items]
    text = ", ".join(names[:max_items])
    if len(names) > max_items:
        text += f" and {len(names) - max_items:,} more"
    return text


def handle_cli_errors(main: Callable[[], None]) -> Callable[[], None]:
    """Decorate a command so that a UserError or an OSError exits with one line and no traceback."""

    @functools.wraps(main)
    def run_command() -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):  # A name in the output may not fit the terminal's encoding.
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            main()
        except BrokenPipeError:  # The reader closed stdout, as `| head` does.
            os._exit(141)
        except (UserError, OSError) as error:
            sys.exit("error: " + " ".join(str(error).split()))
        except KeyboardInterrupt:
            sys.exit(130)

    return run_command
