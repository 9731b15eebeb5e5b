"""Attention modules for feature maps. Each constructor takes the channel count."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from uavcv.nn.backend import CBAM


class CoordinateAttention(nn.Module):
    """Hou, Zhou and Feng (2021): a gate for each row and a gate for each column."""

    def __init__(self, channels: int, reduction: int = 16) -> None:
        super().__init__()
        hidden_channels = max(8, channels // reduction)
        self.shared = nn.Sequential(
            nn.Conv2d(channels, hidden_channels, 1), nn.BatchNorm2d(hidden_channels), nn.Hardswish()
        )
        self.rows = nn.Conv2d(hidden_channels, channels, 1)
        self.columns = nn.Conv2d(hidden_channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        rows, columns = x.mean(3, keepdim=True), x.mean(2, keepdim=True)
        if self.training:  # One batch norm takes the statistics of both.
            features = self.shared(torch.cat([rows, columns.transpose(2, 3)], 2))
            rows = features[:, :, : x.shape[2]]
            columns = features[:, :, x.shape[2] :].transpose(2, 3)
        else:
            rows, columns = self.shared(rows), self.shared(columns)
        return x * self.rows(rows).sigmoid() * self.columns(columns).sigmoid()


class ChannelAttention(nn.Module):
    """ECA (Wang et al., 2020): each channel is gated by the means of adjacent channels."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        size = int((math.log2(channels) + 1) / 2) | 1
        self.mix = nn.Conv2d(1, 1, (size, 1), padding=(size // 2, 0), bias=False)

    def forward(self, x: Tensor) -> Tensor:
        means = x.mean((2, 3), keepdim=True).transpose(1, 2)
        return x * self.mix(means).transpose(1, 2).sigmoid()


class SimAM(nn.Module):
    """Yang et al. (2021): parameter-free gating by the distance from the channel mean."""

    def __init__(self, channels: int) -> None:
        super().__init__()

    def forward(self, x: Tensor) -> Tensor:
        squares = (x - x.mean((2, 3), keepdim=True)).square()
        return x * (squares / (4 * (squares.mean((2, 3), keepdim=True) + 1e-4)) + 0.5).sigmoid()


ATTENTION_MODULES: dict[str, Callable[[int], nn.Module]] = {
    "ca": CoordinateAttention,
    "eca": ChannelAttention,
    "cbam": CBAM,
    "simam": SimAM,
}
