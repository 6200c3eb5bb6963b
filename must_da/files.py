"""The cache directory, file digests, atomic writes, locks and parallel reading."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path

from must_da.console import UserError

CPU_COUNT = os.process_cpu_count() or 1


def get_cache_directory() -> Path:
    return Path(os.environ.get("MUST_CACHE") or Path.home() / ".cache" / "must")


def compute_file_digest(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    """After a kill or a full disk, `path` has either all of its old content or all of `content`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with open(temporary_path, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise UserError(f"cannot write {path} ({error.strerror}); free disk space or use another directory") from error
    finally:
        temporary_path.unlink(missing_ok=True)


def wait_for_lock(path: Path) -> AbstractContextManager[object]:
    """Return a lock between processes for creating `path`. The system releases it if its owner is killed."""
    from filelock import FileLock

    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(path.with_name(f".{path.name}.lock"))


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield function(item) in order, with at most one pending result for each thread."""
    thread_count = min(16, CPU_COUNT)
    with ThreadPoolExecutor(thread_count) as executor:
        yield from executor.map(function, items, buffersize=thread_count + 1)


def is_visible(name: str) -> bool:
    """Return False for hidden files, and for the metadata directories of macOS archives and Synology drives."""
    return not name.startswith(".") and name not in ("__MACOSX", "@eaDir")


def list_files(directory: str | Path) -> Iterator[str]:
    """Yield the visible files at any depth under `directory`, in sorted order."""
    for parent, subdirectories, names in os.walk(directory, followlinks=True):
        subdirectories[:] = sorted(filter(is_visible, subdirectories))
        for name in sorted(filter(is_visible, names)):
            yield os.path.join(parent, name)
