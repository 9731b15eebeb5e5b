"""Device selection on a machine whose CUDA installation does not work."""

import pytest

from uavcv.core.errors import UavcvError, UavcvWarning
from uavcv.models import engines


@pytest.fixture
def broken_cuda(monkeypatch):
    """Simulate a CUDA driver and onnxruntime-gpu without the CUDA libraries."""
    runtime = engines.import_onnxruntime()
    if engines.has_cuda_device():
        pytest.skip("needs a machine without a CUDA device")
    monkeypatch.setattr(engines, "has_cuda_device", lambda: True)
    monkeypatch.setattr(runtime, "get_available_providers", lambda: [engines.CUDA, engines.CPU])
    monkeypatch.setattr(runtime, "preload_dlls", lambda: print("Failed to load libcudnn.so.9"))
    engines._probe_cuda.cache_clear()


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_broken_cuda_fails_if_requested_and_keeps_stdout_clean(broken_cuda, capfd):
    with pytest.raises(UavcvError, match="device='cuda': CUDA failed to initialize"):
        engines.choose_device("cuda")
    with pytest.warns(UavcvWarning, match="using the CPU"):
        assert engines.choose_device("auto") == "cpu"
    stdout, stderr = capfd.readouterr()
    assert not stdout and "libcudnn" in stderr
