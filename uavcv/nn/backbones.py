"""Pretrained feature extractors: download, loading and ONNX export."""

import json
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch
from torch import Tensor, nn

from uavcv.core.errors import UsageError
from uavcv.nn.config import BACKBONE_FILES, BACKBONE_VERSION
from uavcv.nn.onnx_graph import export_graph
from uavcv.nn.pretrained import download_repository

CONFIG_NAME, WEIGHTS_NAME = BACKBONE_FILES
# By backbone version. Earlier ones remain for the feature files that were written with them.
_DINO_IMAGE_SIZES = {1: 168, 2: 224, 3: 224}
_DINO_SIZES = {384: "small", 768: "base", 1024: "large"}
_DINO_KEY_PATTERNS = {
    r"embeddings\.position_embeddings": "pos_embed",
    r"embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"embeddings\.": "",
    r"encoder\.layer\.": "blocks.",
    r"attention\.output\.dense": "attn.proj",
    r"attention\.attention": "attn",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"layernorm": "norm",
}


class FeatureExtractor(nn.Module):
    """A module that maps (image, row, column, RGB) in [0, 1] to (image, feature)."""

    def __init__(self, network: Any, image_size: int, version: int = BACKBONE_VERSION) -> None:
        super().__init__()
        self.network, self.image_size, self.version = network, image_size, version
        self.is_flat = isinstance(network, timm.models.VGG)
        self.is_transformer = isinstance(network, timm.models.VisionTransformer)
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(network.pretrained_cfg[name]))

    def forward(self, images: Tensor) -> Tensor:
        inputs = ((images - self.get_buffer("mean")) / self.get_buffer("std")).permute(0, 3, 1, 2)
        if self.is_transformer:
            return self._pool_blocks(inputs)
        feature_maps = self.network.forward_features(inputs)
        return (
            feature_maps.flatten(1)
            if self.is_flat
            else self.network.forward_head(feature_maps, pre_logits=True)
        )

    def _pool_blocks(self, inputs: Tensor) -> Tensor:
        """Return the class token and the patch tokens' mean and std, after the last four blocks.

        The std describes texture, which the class token discards.
        """
        depth = len(self.network.blocks)
        spaced_indices = sorted({(depth * sixths - 1) // 6 for sixths in (3, 4, 5, 6)})
        blocks = {1: 3, 2: spaced_indices}.get(self.version, min(4, depth))
        parts = []
        for patches, prefix_tokens in self.network.get_intermediate_layers(
            inputs, blocks, return_prefix_tokens=True, norm=True
        ):
            parts += [*prefix_tokens.unbind(1)[:1], mean := patches.mean(1)]
            if self.version > 1:
                parts.append(((patches - mean[:, None]).square().mean(1) + 1e-6).sqrt())
        return torch.cat(parts, 1)


def download_backbone(name: str) -> Path:
    """Download a Hugging Face repository or a timm model, and return its directory."""
    if "/" not in name:
        pretrained_config = timm.is_model(name) and timm.models.get_pretrained_cfg(name)
        if not (pretrained_config and pretrained_config.hf_hub_id):
            raise UsageError(
                f"--backbone {name}: expected a directory, vgg16, dinov2 or a pretrained timm model"
            )
        name = pretrained_config.hf_hub_id
    return download_repository(name, "--backbone")


def load_backbone(
    directory: Path, dino_image_size: int | None = None, version: int = BACKBONE_VERSION
) -> FeatureExtractor:
    """Load a timm model, or a DINOv2 model in the Transformers layout."""
    config = json.loads((directory / CONFIG_NAME).read_bytes())
    state = safetensors.torch.load_file(directory / WEIGHTS_NAME)
    settings: dict[str, Any] = {"pretrained_cfg_overlay": config.get("pretrained_cfg")}
    if config.get("model_type") == "dinov2":
        name = f"vit_{_DINO_SIZES[config['hidden_size']]}_patch14_dinov2"
        state = _convert_dinov2_state(state)
    elif not timm.is_model(name := config.get("architecture", "")):
        raise ValueError("it is neither a timm model nor DINOv2")
    if "dinov2" in name:
        settings["img_size"] = dino_image_size or _DINO_IMAGE_SIZES[version]
    with torch.device("meta" if name.startswith("vgg") else "cpu"):  # Skips a 500 MB random init.
        network: Any = timm.create_model(
            name, num_classes=0, **config.get("model_args", {}), **settings
        )
    if "dinov2" in name:
        state = timm.models.vision_transformer.checkpoint_filter_fn(state, network)
    if missing := network.load_state_dict(state, strict=False, assign=True).missing_keys:
        raise ValueError(f"its weights lack {missing[0]}")
    image_size = settings.get("img_size") or network.pretrained_cfg["input_size"][-1]
    return FeatureExtractor(network, image_size, version).float().eval()


def _convert_dinov2_state(state: dict[str, Tensor]) -> dict[str, Tensor]:
    for pattern, replacement in _DINO_KEY_PATTERNS.items():
        state = {re.sub(pattern, replacement, key): tensor for key, tensor in state.items()}
    del state["mask_token"]
    for key in [key for key in state if ".query." in key]:
        parts = [state.pop(key.replace("query", part)) for part in ("query", "key", "value")]
        state[key.replace("query", "qkv")] = torch.cat(parts)
    return state


def export_backbone(extractor: FeatureExtractor) -> bytes:
    input_shape = (1, extractor.image_size, extractor.image_size, 3)
    graph = export_graph(extractor.cpu().eval(), input_shape, "picture", ["features"])
    return graph.SerializeToString()
