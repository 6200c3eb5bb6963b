"""The selection of onnxruntime's CUDA provider, without a GPU."""

import re
import subprocess
import sys
from pathlib import Path

import onnxruntime
import pytest
import torch
from helpers import ROOT

from must_da.console import UserError
from must_da.inference import create_session

MODEL = str(ROOT / "tests" / "stored" / "images" / "student.onnx")
PROVIDER_LIBRARY = Path(onnxruntime.__file__).parent / "capi" / "libonnxruntime_providers_cuda.so"


@pytest.mark.skipif(not PROVIDER_LIBRARY.exists(), reason="needs onnxruntime-gpu on Linux")
def test_the_installed_packages_supply_every_cuda_library_except_the_driver():
    listing = subprocess.check_output(["ldd", PROVIDER_LIBRARY], text=True)
    linked = set(re.findall(r"lib(?:cu|nv)\w+\.so\.\d+", listing)) - {"libcuda.so.1"}
    script = "import onnxruntime; onnxruntime.preload_dlls(); print(open('/proc/self/maps').read())"
    mappings = subprocess.check_output([sys.executable, "-c", script], text=True)
    loaded = set(re.findall(r"site-packages/nvidia/\S+/(\S+)", mappings))
    assert "libcurand.so.10" in linked and linked | {"libcudnn.so.9"} <= loaded


@pytest.mark.skipif(torch.cuda.is_available() or not PROVIDER_LIBRARY.exists(), reason="needs the provider and no GPU")
def test_requiring_cuda_without_a_driver_shows_the_loaders_error():
    with pytest.raises(UserError, match="CUDA does not run here .*(libcuda.so.1|CUDA failure)"):
        create_session(MODEL, "cuda")


def test_cuda_is_accepted_only_after_a_trial_inference(monkeypatch, capsys):
    class SessionWithoutCudnn(onnxruntime.InferenceSession):
        def __init__(self, model, options, providers, **keywords):
            self.requested = [provider if isinstance(provider, str) else provider[0] for provider in providers]
            super().__init__(model, options, ["CPUExecutionProvider"])

        def get_providers(self):
            return self.requested

        def run(self, *arguments):
            raise RuntimeError("libcudnn.so.9: cannot open shared object file")

    monkeypatch.setattr(onnxruntime, "InferenceSession", SessionWithoutCudnn)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    assert create_session(MODEL, "auto").get_providers() == ["CPUExecutionProvider"]
    assert "libcudnn.so.9" in capsys.readouterr().err
    with pytest.raises(UserError, match="libcudnn.so.9"):
        create_session(MODEL, "cuda")
