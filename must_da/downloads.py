"""Downloads of data sets and pretrained weights."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from time import sleep
from typing import NamedTuple

from must_da.console import UserError, logger
from must_da.files import get_cache_directory, wait_for_lock

TIMEOUT_SECONDS = (4, 30)  # For the connection, and for each read.
RETRY_DELAYS_SECONDS = (0, 1, 4)  # Before each pass over the URLs of a file.


class RemoteFile(NamedTuple):
    urls: tuple[str, ...]  # In order of preference.
    checksum: str | None = None  # "md5:<hex>" or "sha256:<hex>". None if the URL pins a commit of an archive.


def has_valid_signature(path: Path) -> bool:
    """Check a file that has no checksum, so that an error page is never kept in its place."""
    if path.suffix == ".parquet":
        with open(path, "rb") as file:
            return file.read(4) == b"PAR1"
    return zipfile.is_zipfile(path)


def download_url(url: str, checksum: str | None, path: Path) -> None:
    """Create `path` only if the download is complete and valid. Raise OSError otherwise."""
    import pooch

    pooch.get_logger().setLevel("WARNING")
    with TemporaryDirectory(dir=path.parent, prefix=".download") as directory:
        downloader = pooch.HTTPDownloader(progressbar=True, timeout=TIMEOUT_SECONDS)
        try:
            temporary_path = Path(pooch.retrieve(url, checksum, path.name, directory, downloader=downloader))
        except ValueError as error:
            raise OSError("the checksum is wrong") from error
        if checksum is None and not has_valid_signature(temporary_path):
            raise OSError(f"the response is not a {path.suffix} file")
        temporary_path.rename(path)


def describe_error(error: OSError) -> str:
    from requests import HTTPError, RequestException

    if isinstance(error, HTTPError) and error.response is not None:
        return f"HTTP {error.response.status_code}"
    return type(error).__name__ if isinstance(error, RequestException) else str(error)


def download_file(remote_file: RemoteFile, path: Path) -> None:
    """Try each URL in order, several times. Of concurrent processes, one downloads and the others wait."""
    errors = {}
    with wait_for_lock(path):
        for delay in RETRY_DELAYS_SECONDS:
            if path.exists():
                return
            sleep(delay)
            for url in remote_file.urls:
                try:
                    download_url(url, remote_file.checksum, path)
                    return
                except OSError as error:
                    errors[url] = describe_error(error)
                    logger.info(f"{url}: {errors[url]}")
    raise UserError(f"cannot download {path.name}: " + ", ".join(f"{url} ({cause})" for url, cause in errors.items()))


def download_missing(files: Mapping[str, RemoteFile], directory: Path) -> None:
    """Download the files that `directory` lacks. Existing files are not verified, so `directory` may be read-only."""
    missing = {directory / name: file for name, file in files.items() if not (directory / name).exists()}
    try:
        for path, remote_file in missing.items():
            download_file(remote_file, path)
    except UserError as error:
        instructions = "; ".join(f"{file.urls[0]} as {path}" for path, file in missing.items() if not path.exists())
        raise UserError(
            f"{error}. Save {instructions}. Or set --data-dir, or run the demo, which needs no download: python must.py"
        ) from error


def download_directory(archive: RemoteFile, directory: Path) -> None:
    """Unless `directory` exists, create it from the single top-level directory of a zip file."""
    if directory.exists():
        return
    archive_path = directory.with_suffix(".zip")
    download_missing({archive_path.name: archive}, directory.parent)
    with wait_for_lock(directory), TemporaryDirectory(dir=directory.parent, prefix=".unpack") as temporary_directory:
        if directory.exists():  # Another process unpacked it while this one waited.
            return
        try:
            with zipfile.ZipFile(archive_path) as zip_file:
                zip_file.extractall(temporary_directory)
        except zipfile.BadZipFile as error:
            raise UserError(f"cannot unpack {archive_path} ({error}); delete it to download it again") from error
        next(Path(temporary_directory).iterdir()).rename(directory)


def get_pretrained_file(name: str, filename: str, remedy: str) -> str:
    """Return the path of `filename` in the local directory `name`, or in the cached hub repository `name`."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if Path(name).is_dir():
        if not Path(name, filename).exists():
            raise UserError(f"{name} has no {filename}; copy it from the model's repository")
        return str(Path(name, filename))
    cache_directory = get_cache_directory() / "hub"
    cached_path = try_to_load_from_cache(name, filename, cache_directory)
    if isinstance(cached_path, str):  # No request is made, so the weights do not change between runs.
        return cached_path
    try:
        return hf_hub_download(name, filename, cache_dir=cache_directory)
    except Exception as error:  # The client raises its own errors and those of its HTTP library.
        raise UserError(
            f"cannot fetch {filename} of {name} from huggingface.co ({type(error).__name__}); "
            f"download the model on another machine and {remedy}"
        ) from error
