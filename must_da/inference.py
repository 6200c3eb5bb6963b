"""onnxruntime sessions: verified selection of the CUDA provider, and feeding of table rows. No torch."""

import contextlib
import ctypes
import io
import os
from pathlib import Path
from typing import Any

import numpy as np

from must_da.console import UserError, logger
from must_da.data import TEXT_FIELD, Encoding

TEXT_BATCH_SIZE = 32
ELEMENT_TYPES = {"uint8": np.uint8, "int64": np.int64, "float": np.float32, "double": np.float64}


def create_trial_inputs(session: Any) -> dict[str, np.ndarray]:
    inputs = {}
    for model_input in session.get_inputs():
        shape = [size if isinstance(size, int) else 8 for size in model_input.shape]
        dtype = ELEMENT_TYPES.get(model_input.type.removeprefix("tensor(").removesuffix(")"))
        inputs[model_input.name] = np.ones(shape, dtype) if dtype else np.full(shape, "", object)
    return inputs


def create_cuda_session(model: str | bytes, options: Any) -> Any:
    """Return a session that has run on CUDA, or raise the error of the loader or of the trial inference."""
    import onnxruntime

    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        raise RuntimeError("this build of onnxruntime has no CUDA provider")
    with contextlib.redirect_stdout(io.StringIO()):  # onnxruntime prints diagnostics to stdout, where the CSV goes.
        onnxruntime.preload_dlls()
        providers = [("CUDAExecutionProvider", {"cudnn_conv_algo_search": "HEURISTIC"}), "CPUExecutionProvider"]
        session = onnxruntime.InferenceSession(model, options, providers, enable_fallback=False)
    if session.get_providers()[0] != "CUDAExecutionProvider":
        # onnxruntime only logs why the provider did not load. Loading it here raises the same error.
        directory = Path(onnxruntime.__file__).parent / "capi"
        for pattern in ("*providers_shared.*", "*providers_cuda.*"):
            for library in directory.glob(pattern):
                ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
        raise RuntimeError("onnxruntime fell back to the CPU")
    session.run(None, create_trial_inputs(session))  # cuDNN is loaded only at the first convolution.
    return session


def create_session(model: str | bytes, device: str = "auto") -> Any:
    """Load a path or a serialized model. device="auto" uses CUDA if it works, and device="cuda" requires it."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Idle threads yield to image decoding.
    cuda_error = None
    if device != "cpu":
        try:
            return create_cuda_session(model, options)
        except Exception as error:  # onnxruntime's errors share no other base class.
            cuda_error = " ".join(str(error).split())
    try:
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    except Exception as error:
        raise UserError(f"cannot load the model ({error}); give the file that export.py wrote") from error
    if device == "cuda":
        raise UserError(
            f"CUDA does not run here ({cuda_error}); it needs a GPU, its driver and onnxruntime-gpu[cuda,cudnn]; "
            "or use --device cpu"
        )
    if cuda_error:
        logger.info(f"CUDA is not used: {cuda_error}")
    return session


class TableFeeder:
    """Run a session on a structured array of parsed rows. Its text field is tokenized."""

    def __init__(self, session: Any, encoding: Encoding) -> None:
        self.session = session
        self.column_names = [model_input.name for model_input in session.get_inputs()]
        self.tokenizer = None
        if "input_ids" in self.column_names:
            from must_da.text import TextTokenizer

            self.tokenizer = TextTokenizer(encoding["tokenizer"])
            self.column_names = [name for name in self.column_names if name not in ("input_ids", "attention_mask")]

    def run_batch(self, rows: np.ndarray) -> np.ndarray:
        inputs = {name: np.ascontiguousarray(rows[name]) for name in self.column_names}
        if self.tokenizer is not None:
            inputs |= self.tokenizer.encode_batch(rows[TEXT_FIELD])
        return self.session.run(None, inputs)[0]

    def run_session(self, rows: np.ndarray) -> np.ndarray:
        if self.tokenizer is None:
            return self.run_batch(rows)
        order = np.argsort([len(text) for text in rows[TEXT_FIELD]], kind="stable")  # Minimizes padding.
        batches = np.split(order, range(TEXT_BATCH_SIZE, len(order), TEXT_BATCH_SIZE))
        outputs = np.concatenate([self.run_batch(rows[indices]) for indices in batches])
        return outputs[np.argsort(order)]
