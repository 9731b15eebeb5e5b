"""The cache of traced graphs never changes what is exported."""

import numpy as np
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from torch import nn

from uavcv.nn.onnx_graph import export_graph


class ScaledConv(nn.Module):
    def __init__(self, seed, gain=1.0, stride=1):
        super().__init__()
        torch.manual_seed(seed)
        self.conv, self.norm = nn.Conv2d(3, 4, 3, stride), nn.BatchNorm2d(4)
        self.norm.running_mean.normal_()
        self.register_buffer("mul", torch.rand(1), persistent=False)
        self.gain = torch.tensor([gain])

    def forward(self, images):
        return self.norm(self.conv(images)) * self.gain + self.mul


def export_and_compare(module):
    graph = export_graph(module.eval(), (1, 3, 8, 12), "images", ["maps"], {2: "rows", 3: "cols"})
    images = torch.rand(1, 3, 10, 6)
    (actual,) = ReferenceEvaluator(graph).run(None, {"images": images.numpy()})
    assert np.allclose(actual, module(images).detach(), atol=1e-5)
    return graph.SerializeToString()


def test_cached_graph_uses_current_weights_and_attributes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    traced = export_and_compare(ScaledConv(0))
    assert __file__.encode() not in traced
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(torch.onnx, "export")
        assert export_and_compare(ScaledConv(0)) == traced
        export_and_compare(ScaledConv(1))
    (cache_path,) = tmp_path.glob("uavcv/graphs/*")
    cache_path.write_bytes(b"damaged")
    assert export_and_compare(ScaledConv(0)) == traced
    export_and_compare(ScaledConv(0, gain=1.00005))
    export_and_compare(ScaledConv(0, stride=2))
