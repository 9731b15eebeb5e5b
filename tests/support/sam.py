"""A substitute for the converted SAM 2 graphs, whose mask is every bright pixel near a prompt."""

import numpy as np
from onnx.parser import parse_model

from uavcv.core.archive import save_archive
from uavcv.models import sam

# Each cell's features are its 16 logits, in the decoder's order: 2 x 2 blocks of 2 x 2.
_ENCODER = """
<ir_version: 8, opset_import: ["": 17]>
encoder (float[1, 768, 768, 3] image) => (float[48, 48, 16] features)
<int64[7] blocks = {48, 2, 2, 48, 2, 2, 1}, int64[3] shape = {48, 48, 16}, float middle = {0.51}> {
    gray = ReduceMean<axes = [3], keepdims = 0>(image)
    pixels_shape = Constant<value_ints = [192, 4, 192, 4]>()
    pixels = Reshape(gray, pixels_shape)
    means = ReduceMean<axes = [1, 3], keepdims = 0>(pixels)
    logits = Sub(means, middle)
    nested = Reshape(logits, blocks)
    ordered = Transpose<perm = [0, 3, 1, 4, 2, 5, 6]>(nested)
    features = Reshape(ordered, shape)
}
"""
_DECODER = """
<ir_version: 8, opset_import: ["": 17]>
decoder (float[1, count, 18] tokens) => (float[cells, 16, 4] logits, float[4] scores)
<int64[3] starts = {0, 3, 2}, int64[3] stops = {1, 9999, 18}, int64[3] shape = {-1, 16, 1},
 float[4] ones = {1, 1, 1, 1}, float[4] estimates = {0.9, 0.8, 0.7, 0.6}> {
    cells = Slice(tokens, starts, stops)
    column = Reshape(cells, shape)
    logits = Mul(column, ones)
    scores = Identity(estimates)
}
"""


def cache_sam_oracle():
    """Store the graphs as the cache entry of the default model."""
    graphs = {
        name: np.frombuffer(parse_model(text).SerializeToString(), np.uint8)
        for name, text in (("encoder", _ENCODER), ("decoder", _DECODER))
    }
    (path := sam.get_cache_path(sam.DEFAULT_MODEL)).parent.mkdir(parents=True, exist_ok=True)
    save_archive(path, {"version": sam._VERSION}, graphs)
