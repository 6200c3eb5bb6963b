"""The conversion of parsed table rows to features, as an ONNX graph.

Training runs this graph with onnxruntime, and export.py copies it into the model, so the two cannot differ.
Shapes: N rows, K columns of one type, D features. Intermediate tensors have N as their last axis, because onnxruntime's
Gather is several times faster on whole rows.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from scipy import sparse

from must_da.data import Encoding, Inputs, get_chunk_size
from must_da.inference import TableFeeder, create_session
from must_da.tables import ColumnSpec, ColumnType, count_features, get_input_name

OPSET_VERSION = 18
ML_OPSET = helper.make_opsetid("ai.onnx.ml", 2)
OUTPUT_NAME = "encoding/features"


class GraphBuilder:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []
        self.constants: list[TensorProto] = []

    def add_input(self, name: str, element_type: int, shape: Sequence[str] = ("N",)) -> str:
        self.inputs.append(helper.make_tensor_value_info(name, element_type, shape))
        return name

    def add_constant(self, value: object, dtype: type = np.int64) -> str:
        name = f"encoding/constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.array(value, dtype), name))
        return name

    def add_node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        """Return the name of the node's output."""
        name = f"encoding/{operator}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def stack_columns(self, columns: Sequence[str]) -> str:
        """K tensors (N,) to (K, N), with two nodes for any K."""
        return self.add_node(
            "Reshape", self.add_node("Concat", *columns, axis=0), self.add_constant([len(columns), -1])
        )


def add_number_features(graph: GraphBuilder, specs: Sequence[ColumnSpec]) -> list[str]:
    """Encode each signal as its standardized value and one ramp for each bin (Gorishniy et al., 2022).

    Both have the form clip((x - centre) · slope, ±limit). A missing value gives 0 in both, and 1 in the column's flag.
    """
    add_node, add_constant = graph.add_node, graph.add_constant
    x = graph.stack_columns([graph.add_input(get_input_name(spec), TensorProto.DOUBLE) for spec in specs])
    x = add_node("Add", x, add_node("Sub", x, x))  # Converts infinities to NaN.
    blocks = []

    signals = [(column, signal) for column, spec in enumerate(specs) for signal in spec["signals"]]
    parameters = []
    for index, (_, signal) in enumerate(signals):
        parameters.append((index, signal["mean"], 1 / signal["scale"], signal["limit"]))
        edges = signal["edges"]
        limit = (len(edges) - 1) ** -0.25
        for low, high in pairwise(edges):
            parameters.append((index, (low + high) / 2, 2 * limit / (high - low), limit))
    if signals:
        periods = np.array([[signal["period"]] for _, signal in signals])
        divisors = add_constant(np.where(periods > 0, periods, np.inf), np.float64)
        values = add_node("Gather", x, add_constant([column for column, _ in signals]))
        cycle_counts = add_node("Floor", add_node("Div", values, divisors))
        values = add_node("Sub", values, add_node("Mul", cycle_counts, add_constant(periods, np.float64)))

        indices, centres, slopes, limits = np.array(parameters).T[:, :, None]
        features = add_node("Gather", values, add_constant(indices[:, 0]))  # (D, N)
        features = add_node("Sub", features, add_constant(centres, np.float64))
        features = add_node("Mul", features, add_constant(slopes, np.float64))
        features = add_node("Cast", features, to=TensorProto.FLOAT)
        features = add_node("Where", add_node("IsNaN", features), add_constant(0, np.float32), features)
        features = add_node("Min", features, add_constant(limits, np.float32))
        blocks.append(add_node("Max", features, add_constant(-limits, np.float32)))

    flagged_columns = [column for column, spec in enumerate(specs) if spec["gaps"]]
    if flagged_columns:
        values = add_node("Cast", add_node("Gather", x, add_constant(flagged_columns)), to=TensorProto.FLOAT)
        blocks.append(add_node("Cast", add_node("IsNaN", values), to=TensorProto.FLOAT))
    return [add_node("Transpose", block) for block in blocks]


def add_category_features(graph: GraphBuilder, specs: Sequence[ColumnSpec]) -> str:
    """One-hot encode each column. A rare or unseen value gives zeros."""
    codes = []
    for spec in specs:
        code_by_spelling = {spelling: code for code, spellings in enumerate(spec["values"]) for spelling in spellings}
        column = graph.add_input(get_input_name(spec), TensorProto.STRING)
        lookup = {"keys_strings": list(code_by_spelling), "values_int64s": list(code_by_spelling.values())}
        codes.append(graph.add_node("LabelEncoder", column, domain=ML_OPSET.domain, default_int64=-1, **lookup))
    pairs = [(column, code) for column, spec in enumerate(specs) for code in range(len(spec["values"]))]
    columns, expected_codes = np.array(pairs).T
    actual_codes = graph.add_node("Gather", graph.stack_columns(codes), graph.add_constant(columns))
    is_equal = graph.add_node("Equal", actual_codes, graph.add_constant(expected_codes[:, None]))
    return graph.add_node("Transpose", graph.add_node("Cast", is_equal, to=TensorProto.FLOAT))


def add_term_features(graph: GraphBuilder, terms: Sequence[Sequence[int]]) -> str:
    """Count each term, single words before pairs, and scale log(1 + count) to unit length."""
    input_ids = graph.add_input("input_ids", TensorProto.INT64, ("N", "T"))
    attention_mask = graph.add_input("attention_mask", TensorProto.INT64, ("N", "T"))
    counts = graph.add_node(
        "TfIdfVectorizer",
        graph.add_node("Mul", input_ids, attention_mask),
        mode="TF",
        min_gram_length=1,
        max_gram_length=2,
        max_skip_count=0,
        ngram_counts=[0, sum(len(term) == 1 for term in terms)],
        ngram_indexes=list(range(len(terms))),
        pool_int64s=[token for term in terms for token in term],
    )
    weights = graph.add_node("Log", graph.add_node("Add", counts, graph.add_constant(1, np.float32)))
    length = graph.add_node("ReduceL2", weights, graph.add_constant([1]))
    return graph.add_node("Div", weights, graph.add_node("Max", length, graph.add_constant(1e-6, np.float32)))


def count_encoded_features(encoding: Encoding) -> int:
    """Return D, which is 0 if a pretrained encoder reads the table's only columns."""
    return sum(map(count_features, encoding.get("schema", ()))) + len(encoding.get("terms", ()))


def create_encoder(encoding: Encoding) -> onnx.ModelProto:
    """Create the graph from one input for each column, and tokens for a bag of words, to float32 (N, D)."""
    graph = GraphBuilder()
    numbers = [spec for spec in encoding["schema"] if spec["type"] in (ColumnType.NUMBER, ColumnType.DATE)]
    categories = [spec for spec in encoding["schema"] if spec["type"] == ColumnType.CATEGORY]
    blocks = []
    if "terms" in encoding:
        blocks.append(add_term_features(graph, encoding["terms"]))
    if numbers:
        blocks += add_number_features(graph, numbers)
    if categories:
        blocks.append(add_category_features(graph, categories))
    graph.nodes.append(helper.make_node("Concat", blocks, [OUTPUT_NAME], axis=1))
    output = helper.make_tensor_value_info(OUTPUT_NAME, TensorProto.FLOAT, ("N", count_encoded_features(encoding)))
    proto = helper.make_graph(graph.nodes, "encoding", graph.inputs, [output], graph.constants)
    return helper.make_model(proto, opset_imports=[helper.make_opsetid("", OPSET_VERSION), ML_OPSET], ir_version=10)


def prepend_encoder(model: onnx.ModelProto, encoding: Encoding) -> None:
    """Replace the input `features` of `model` by the encoder's graph, whose inputs keep their names."""
    encoder = create_encoder(encoding).graph
    public_names = {"features": OUTPUT_NAME} | {output.name: output.name for output in model.graph.output}
    public_names |= {name: name for name in ("", "input_ids", "attention_mask")}

    def qualify_name(name: str) -> str:  # A column may have the name of an internal tensor, such as `linear`.
        return public_names.get(name, f"network/{name}")

    graph = model.graph
    for node in graph.node:
        node.input[:] = map(qualify_name, node.input)
        node.output[:] = map(qualify_name, node.output)
    for constant in graph.initializer:
        constant.name = qualify_name(constant.name)
    nodes = [*encoder.node, *graph.node]
    inputs = [*(value for value in graph.input if value.name != "features"), *encoder.input]
    initializers = [*encoder.initializer, *graph.initializer]
    graph.CopyFrom(helper.make_graph(nodes, graph.name, inputs, list(graph.output), initializers))
    model.opset_import.append(ML_OPSET)


class RowEncoder:
    """Run the encoder's graph on structured arrays of parsed rows."""

    def __init__(self, encoding: Encoding, allow_sparse: bool = True) -> None:
        self.session = create_session(create_encoder(encoding).SerializeToString(), "cpu")
        self.feeder = TableFeeder(self.session, encoding)
        self.feature_count = count_encoded_features(encoding)
        category_count = sum(len(spec.get("values", ())) for spec in encoding["schema"])
        is_mostly_zero = "terms" in encoding or category_count > max(100, self.feature_count / 2)
        self.is_sparse = allow_sparse and is_mostly_zero

    def __call__(self, rows: np.ndarray) -> Inputs:
        chunk_size = max(64, get_chunk_size([self.feature_count]))
        starts = range(0, len(rows), chunk_size)
        chunks = (self.feeder.run_session(rows[start : start + chunk_size]) for start in starts)
        if self.is_sparse:
            return sparse.vstack([sparse.csr_matrix(chunk) for chunk in chunks], format="csr")
        features = np.empty((len(rows), self.feature_count), np.float32)
        for start, chunk in zip(starts, chunks, strict=True):
            features[start : start + chunk_size] = chunk
        return features
