"""Replay a network's forward and backward passes as CUDA graphs.

A small detector launches thousands of short kernels in each step, which takes Python longer than
the GPU takes to run them. The loss has data-dependent shapes, so it is not captured.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten


class GraphedForward:
    """A replacement for `forward`, for inputs with the shape of `example`.

    `torch.cuda.make_graphed_callables` would accumulate each parameter's gradient in a separate
    autograd node on another stream. Here the backward graph writes the gradients directly.
    """

    def __init__(self, forward: Callable[[Tensor], Any], network: nn.Module, example: Tensor):
        self._input = example.clone()
        self._forward_graph, self._backward_graph = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()
        self._warm_up(forward, network, stream)
        with torch.cuda.graph(self._forward_graph, stream=stream):
            outputs, self._structure = tree_flatten(forward(self._input))
        self._output_gradients = {
            index: torch.zeros_like(output)
            for index, output in enumerate(outputs)
            if output.requires_grad
        }
        roots = [outputs[index] for index in self._output_gradients]
        with torch.cuda.graph(self._backward_graph, self._forward_graph.pool(), stream):
            torch.autograd.backward(roots, list(self._output_gradients.values()))
        self._outputs = [output.detach() for output in outputs]
        self._gradients = {parameter: parameter.grad for parameter in network.parameters()}
        network.zero_grad()

    def _warm_up(
        self, forward: Callable[[Tensor], Any], network: nn.Module, stream: torch.cuda.Stream
    ) -> None:
        """Initialize cuDNN and cuBLAS on `stream`, and restore the batch norm statistics."""
        saved_buffers = [(buffer, buffer.clone()) for buffer in network.buffers()]
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # Cached blocks of the default stream are of no use to `stream`.
        with torch.cuda.stream(stream):
            outputs = tree_flatten(forward(self._input))[0]
            roots = [output for output in outputs if output.requires_grad]
            torch.autograd.backward(roots, [torch.zeros_like(root) for root in roots])
        torch.cuda.synchronize()
        network.zero_grad()
        for buffer, saved_buffer in saved_buffers:
            buffer.copy_(saved_buffer)

    def __call__(self, rgb: Tensor) -> Any:
        self._input.copy_(rgb)
        self._forward_graph.replay()
        outputs = list(self._outputs)
        # The empty tensor makes autograd call `_Replay.backward`.
        tracked = _Replay.apply(self, rgb.new_empty(0, requires_grad=True))
        for index, output in zip(self._output_gradients, tracked, strict=True):
            outputs[index] = output
        return tree_unflatten(outputs, self._structure)

    def get_differentiable_outputs(self) -> tuple[Tensor, ...]:
        return tuple(self._outputs[index].detach() for index in self._output_gradients)

    def replay_backward(self, output_gradients: tuple[Tensor, ...]) -> None:
        for target, source in zip(self._output_gradients.values(), output_gradients, strict=True):
            target.copy_(source)
        self._backward_graph.replay()
        for parameter, gradient in self._gradients.items():
            parameter.grad = gradient


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphed: GraphedForward, _: Tensor) -> tuple[Tensor, ...]:
        ctx.graphed = graphed
        return graphed.get_differentiable_outputs()

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[None, None]:
        ctx.graphed.replay_backward(output_gradients)
        return None, None
