"""SAM 2 (Ravi et al., 2024): loading from the Transformers layout, and ONNX export."""

import json
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from uavcv.nn.backend import import_sam_modules
from uavcv.nn.config import BACKBONE_FILES
from uavcv.nn.onnx_graph import export_graph

_WIDTH = 256
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_KEY_PATTERNS = {
    r"^vision_encoder\.backbone": "trunk",
    r"^vision_encoder\.neck\.convs": "laterals",
    r"^mask_decoder": "decoder",
    r"^prompt_encoder\.(shared_embedding\.)?": "",
    r"patch_embed\.projection": "patch_embed.proj",
    r"upscale_conv1": "output_upscaling.0",
    r"upscale_layer_norm": "output_upscaling.1",
    r"upscale_conv2": "output_upscaling.3",
    r"layer_norm": "norm",
    r"o_proj": "out_proj",
    r"(_head|_mlps\.\d)\.layers\.0": r"\1.layers.1",
    r"(_head|_mlps\.\d)\.proj_out": r"\1.layers.2",
    r"proj_in": "layers.0",
    r"proj_out": "layers.1",
}


class Sam(nn.Module):
    """The layers that still images need. `config` describes the Hiera backbone."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        hiera_type, decoder_type, transformer_type = import_sam_modules()
        self.trunk = hiera_type(
            config["hidden_size"],
            config["num_attention_heads"],
            stages=config["blocks_per_stage"],
            window_pos_embed_bkg_spatial_size=config["window_positional_embedding_background_size"],
            window_spec=config["window_size_per_stage"],
            global_att_blocks=config["global_attention_blocks"],
        )
        self.laterals = nn.ModuleList(nn.Conv2d(n, _WIDTH, 1) for n in self.trunk.channel_list)
        self.decoder = decoder_type(
            _WIDTH,
            transformer_type(2, _WIDTH, 8, 2048),
            use_high_res_features=True,
            iou_prediction_use_sigmoid=True,
            pred_obj_scores=True,
            pred_obj_scores_mlp=True,
        )
        self.point_embed = nn.Embedding(4, _WIDTH)
        self.not_a_point_embed = nn.Embedding(1, _WIDTH)
        self.no_mask_embed = nn.Embedding(1, _WIDTH)
        self.no_memory_embedding = nn.Parameter(torch.zeros(1, 1, _WIDTH))
        self.positional_embedding = nn.Parameter(torch.zeros(2, _WIDTH // 2))


class _Encoder(nn.Module):
    """Maps (1, row, column, RGB) in [0, 1] to (row, column, feature) at a stride of 16.

    Each cell also holds its 2 x 2 features of stride 8 and its 4 x 4 of stride 4, so that any
    subset of the cells is a complete input for the decoder.
    """

    def __init__(self, network: Sam, image_size: int) -> None:
        super().__init__()
        self.network = network
        self.mean, self.std = nn.Buffer(torch.tensor(_MEAN)), nn.Buffer(torch.tensor(_STD))
        self.positions = nn.Buffer(network.trunk._get_pos_embed((image_size // 4,) * 2).detach())

    def forward(self, rgb: Tensor) -> Tensor:
        network, trunk = self.network, self.network.trunk
        tokens = trunk.patch_embed(((rgb - self.mean) / self.std).permute(0, 3, 1, 2))
        tokens, stages = tokens + self.positions, []
        for index, block in enumerate(trunk.blocks):
            tokens = block(tokens)
            stages += [tokens[0]] if index in trunk.stage_ends else []
        coarse = _project_features(stages[3], network.laterals[0])
        coarse = coarse.repeat_interleave(2, 0).repeat_interleave(2, 1)
        embedding = _project_features(stages[2], network.laterals[1]) + coarse
        embedding = embedding + network.no_memory_embedding + network.no_mask_embed.weight
        medium = _project_features(stages[1], network.laterals[2], network.decoder.conv_s1)
        fine = _project_features(stages[0], network.laterals[3], network.decoder.conv_s0)
        return torch.cat([embedding, _merge_cells(medium), _merge_cells(_merge_cells(fine))], -1)


def _project_features(features: Tensor, first: Any, second: Any = None) -> Tensor:
    """Apply one or two 1 x 1 convolutions to channels-last features, as a single product."""
    weight, bias = first.weight.flatten(1), first.bias
    if second:
        outer = second.weight.flatten(1)
        weight, bias = outer @ weight, outer @ bias + second.bias
    return functional.linear(features, weight, bias)


def _merge_cells(features: Tensor) -> Tensor:
    """Concatenate the features of each 2 x 2 cells, in row-major order."""
    return features.unflatten(1, (-1, 2)).unflatten(0, (-1, 2)).transpose(1, 2).flatten(2)


class _Decoder(nn.Module):
    """Maps the tokens of `models.sam` to (cell, 16, mask) logits and each mask's predicted IoU."""

    def __init__(self, network: Sam) -> None:
        super().__init__()
        self.network = network

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        network, decoder = self.network, self.network.decoder
        angles = (2 * tokens[..., :2] - 1) @ network.positional_embedding * (2 * torch.pi)
        positions = torch.cat([angles.sin(), angles.cos()], -1)
        types = tokens[:, :3, 2:7]
        embeddings = torch.cat([network.point_embed.weight, network.not_a_point_embed.weight])
        prompt = positions[:, :3] * (1 - types[..., 4:]) + types @ embeddings
        outputs = (decoder.obj_score_token, decoder.iou_token, decoder.mask_tokens)
        queries = torch.cat([*(output.weight[None] for output in outputs), prompt], 1)
        cells, medium, fine = tokens[:, 3:, 2:].split([_WIDTH, _WIDTH, 2 * _WIDTH], -1)
        queries, cells = decoder.transformer(cells.mT, positions[:, 3:].mT, queries)
        first, norm, activation, second, _ = decoder.output_upscaling
        cells = _upsample_cells(cells[0], first, medium)
        cells = functional.layer_norm(cells, norm.weight.shape, norm.weight, norm.bias, norm.eps)
        cells = activation(_upsample_cells(activation(cells), second, fine))
        heads = enumerate(decoder.output_hypernetworks_mlps, 2)
        weights = torch.stack([head(queries[0, index]) for index, head in heads], 1)
        return (cells @ weights).reshape(-1, 16, 4), decoder.iou_prediction_head(queries[0, 1])


def _upsample_cells(cells: Tensor, layer: Any, skip: Tensor) -> Tensor:
    """Apply a 2 x 2 transposed convolution to (cell, feature), giving four rows for each."""
    cells = cells @ layer.weight.permute(0, 2, 3, 1).flatten(1) + layer.bias.repeat(4)
    return (cells + skip.reshape(cells.shape)).reshape(-1, layer.out_channels)


def export_sam(directory: Path, image_size: int) -> tuple[bytes, bytes]:
    """Return the ONNX graphs of the encoder and the decoder."""
    network = load_sam(directory)
    input_shape = (1, image_size, image_size, 3)
    encoder = export_graph(_Encoder(network, image_size), input_shape, "image", ["features"])
    decoder = export_graph(
        _Decoder(network), (1, 99, 4 * _WIDTH + 2), "tokens", ["logits", "scores"], {1: "count"}
    )
    return encoder.SerializeToString(), decoder.SerializeToString()


def load_sam(directory: Path) -> Sam:
    config_path, weights_path = (directory / name for name in BACKBONE_FILES)
    config = json.loads(config_path.read_bytes())
    if not str(config.get("model_type")).startswith("sam2"):
        raise ValueError(f"its model_type is {config.get('model_type')!r}, expected 'sam2'")
    state = safetensors.torch.load_file(weights_path)
    for pattern, replacement in _KEY_PATTERNS.items():
        state = {re.sub(pattern, replacement, key): tensor for key, tensor in state.items()}
    network = Sam(config["vision_config"]["backbone_config"])
    if missing := network.load_state_dict(state, strict=False).missing_keys:
        raise ValueError(f"its weights lack {missing[0]}")
    return network.eval()
