"""Inference with onnxruntime: images, directories or tables in, CSV out. This module never imports torch.

python predict.py MODEL.onnx INPUT... [--device auto|cpu|cuda] [--probabilities] [--id-column NAME]
"""

import csv
import io
import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np

from must_da.console import ArgumentParser, UserError, handle_cli_errors, logger
from must_da.data import (
    FULL_INTENSITY_RANGE,
    Encoding,
    get_chunk_size,
    is_image_path,
    iterate_chunks,
    list_images,
    read_image,
)
from must_da.files import map_in_threads
from must_da.inference import TableFeeder, create_session

FORMAT_VERSION = 2

type Predictions = Iterator[tuple[Sequence[str], np.ndarray]]  # Batches of input names and model outputs.


def escape_spreadsheet_formula(cell: str) -> str:
    """Prefix text that a spreadsheet would evaluate as a formula with `'`. Numbers are unchanged."""
    is_formula = cell.startswith(("\t", "\r")) or cell.lstrip().startswith(("=", "+", "-", "@"))
    if is_formula and not re.fullmatch(r"[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?", cell):
        return "'" + cell
    return cell


def get_prediction_header(probability_classes: Sequence[str] = ()) -> list[str]:
    return ["input", "prediction", "confidence", *(f"probability_{name}" for name in probability_classes)]


def format_predictions(
    names: Iterable[str], outputs: np.ndarray, classes: Sequence[str], with_probabilities: bool = False
) -> Iterator[list[str]]:
    """Yield a CSV row for each row of `outputs`: probabilities (N, C), or values (N, 1) if `classes` is empty."""
    labels = [escape_spreadsheet_formula(name) for name in classes]
    for name, output, index in zip(names, outputs, outputs.argmax(axis=1).tolist(), strict=True):
        row = [escape_spreadsheet_formula(name)]
        if classes:
            row += [labels[index], f"{output.item(index):.4f}"]
        else:
            row += [f"{output.item():.8g}", ""]
        if with_probabilities:
            row += [f"{probability:.4f}" for probability in output.tolist()]
        yield row


class Predictor:
    """Predict files with an exported model. An input that cannot be read is logged and skipped."""

    def __init__(self, model_path: str, device: str, id_column: str = "", text_encoding: str = "") -> None:
        self.session = create_session(model_path, device)
        self.id_column = id_column
        self.text_encoding = text_encoding
        self.has_errors = False
        metadata = self.session.get_modelmeta().custom_metadata_map
        if metadata.get("format") not in [str(version) for version in range(1, FORMAT_VERSION + 1)]:
            raise UserError(f"{model_path} was not written by export.py, or by a newer one; export again or upgrade")
        self.classes: list[str] = json.loads(metadata["classes"])
        self.image_size: int = json.loads(metadata["image_size"])
        self.encoding: Encoding = json.loads(metadata["encoding"])
        if "tokenizer" in metadata:
            self.encoding["tokenizer"] = metadata["tokenizer"]
        if metadata["format"] == "1":
            self.encoding["intensity_range"] = FULL_INTENSITY_RANGE
        logger.info(f"Model for {metadata['target']}, running on {self.session.get_providers()[0]}")

    def report_error(self, message: object) -> None:
        logger.error(f"error: {message}")
        self.has_errors = True

    def run_model(self, x: np.ndarray) -> np.ndarray:
        return self.session.run(None, {self.session.get_inputs()[0].name: x})[0]

    def read_chunks(self, path: str, columns: Sequence[str]) -> Iterator[tuple[np.ndarray, Any]]:
        """Yield the row names and the DataFrame of each chunk. The first row under the header is `path:1`."""
        from must_da import table_files

        row_count = 0
        for chunk in table_files.iterate_table(Path(path), [*columns, self.id_column], self.text_encoding):
            chunk.index = range(row_count, row_count + len(chunk))
            row_count += len(chunk)
            if self.id_column:
                names = table_files.get_strings(table_files.get_columns(chunk, [self.id_column])[0])
            else:
                names = np.array([f"{path}:{index + 1}" for index in chunk.index], object)
            if len(chunk):
                yield names, chunk

    def list_named_images(self, paths: Sequence[str]) -> Iterator[tuple[str, str]]:
        """Yield the name and the path of each image in the files, directories and tables `paths`."""
        for path in paths:
            if "image_column" in self.encoding and Path(path).is_file() and not is_image_path(path):
                from must_da import table_files

                column_names = [self.encoding["image_column"]]
                for names, chunk in self.read_chunks(path, column_names):
                    image_paths = table_files.resolve_image_paths(
                        table_files.get_columns(chunk, column_names)[0], Path(path)
                    )
                    yield from zip(names if self.id_column else image_paths, image_paths, strict=True)
            else:
                for image_path in list_images(path) if Path(path).is_dir() else [path]:
                    yield image_path, image_path

    def predict_images(self, paths: Sequence[str]) -> Predictions:
        def read_images(group: Sequence[tuple[str, str]]) -> tuple[list[str], list[np.ndarray]]:
            names = []
            images = []
            for name, path in group:
                try:
                    images.append(read_image(path, self.image_size, self.encoding.get("intensity_range")))
                    names.append(name)
                except UserError as error:
                    self.report_error(error)
            return names, images

        batch_size = min(64, get_chunk_size((self.image_size, self.image_size, 3)))
        groups = batched(self.list_named_images(paths), batch_size, strict=False)
        for names, images in map_in_threads(read_images, groups):
            if names:
                yield names, self.run_model(np.stack(images))

    def predict_table(self, path: str) -> Predictions:
        from must_da.tables import parse_rows

        schema = self.encoding["schema"]
        feeder = TableFeeder(self.session, self.encoding)
        for names, chunk in self.read_chunks(path, [spec["name"] for spec in schema]):
            rows, errors = parse_rows(chunk, schema)
            for index, message in errors.items():
                self.report_error(f"{path}, row {chunk.index[index] + 1}: {message}")
            usable_indices = np.delete(np.arange(len(rows)), list(errors))
            for start in range(0, len(usable_indices), 1024):
                indices = usable_indices[start : start + 1024]
                yield names[indices].tolist(), feeder.run_session(rows[indices])

    def predict_features(self, path: str) -> Predictions:
        """Predict with a model that takes a `features` matrix: the Amazon benchmark, or a table of format 1."""
        from must_da import bag_of_words, format1

        if "svmlight" in self.encoding:
            features = bag_of_words.read_svmlight(path, self.encoding["svmlight"])[0]
            chunks = iter([([f"{path}:{index + 1}" for index in range(features.shape[0])], features)])
        else:
            specs = self.encoding["columns"]
            tables = self.read_chunks(path, [spec["name"] for spec in specs])
            chunks = ((names.tolist(), format1.encode(table, specs)) for names, table in tables)
        for names, features in chunks:
            yield names, np.concatenate([self.run_model(x) for x in iterate_chunks(features)])

    def predict_files(self, paths: Sequence[str]) -> Predictions:
        if self.image_size:
            yield from self.predict_images(paths)
            return
        if not self.encoding.keys() & {"schema", "columns", "svmlight"}:
            raise UserError("this model was trained on arrays; pass arrays to onnxruntime (see docs/serving.md)")
        for path in paths:
            if Path(path).is_dir() or is_image_path(path):
                raise UserError(f"{path} is not a table, and this model was trained on one; give a table file")
            yield from self.predict_table(path) if "schema" in self.encoding else self.predict_features(path)


@handle_cli_errors
def main() -> None:
    parser = ArgumentParser(description="Predict with an exported model. Prints CSV: input,prediction,confidence.")
    parser.add_argument("model", help="the ONNX file that export.py wrote")
    parser.add_argument("inputs", nargs="+", help="images, directories of images, or tables")
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto", help="auto: CUDA if it works")
    parser.add_argument("--probabilities", action="store_true", help="add a column for each class")
    parser.add_argument("--id-column", default="", help="the table column that names the rows, instead of file:row")
    parser.add_argument("--encoding", default="", help="the text encoding of a table; by default it is detected")
    arguments = parser.parse_args()
    for path in (arguments.model, *arguments.inputs):
        if not Path(path).exists():
            raise UserError(f"{path} does not exist; check the path")

    predictor = Predictor(arguments.model, arguments.device, arguments.id_column, arguments.encoding)
    if arguments.probabilities and not predictor.classes:
        raise UserError("--probabilities needs a classification model, and this one is a regression")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    writer = csv.writer(sys.stdout, lineterminator="\n")
    row_count = 0
    for names, outputs in predictor.predict_files(arguments.inputs):
        if row_count == 0:
            writer.writerow(get_prediction_header(predictor.classes if arguments.probabilities else ()))
        writer.writerows(format_predictions(names, outputs, predictor.classes, arguments.probabilities))
        row_count += len(names)
    if predictor.has_errors:
        sys.exit(1)
    if row_count == 0:
        raise UserError("the inputs have no images or rows; check the paths")


if __name__ == "__main__":
    main()
