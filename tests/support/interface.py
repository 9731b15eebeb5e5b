"""Describes the names that users' programs and files depend on, for comparison with a release."""

import hashlib
from unittest.mock import patch

from tests.support.flights import SIZE, CameraPose
from tests.support.scenes import make_class_map, make_scene, save_coco, save_landcover_dataset
from uavcv import manual
from uavcv.nn.config import LISTED_ARCHITECTURES, ModelConfig

ARCHITECTURE_VARIANTS = {name: (name, {}) for name in LISTED_ARCHITECTURES} | {
    f"{name} {key}={value}": (name, {key: value})
    for name, key, values in [
        ("drone-yolo-nano", "p2", [False]),
        ("drone-yolo-nano", "sandwich", [False]),
        ("drone-yolo-nano", "repvgg", [False]),
        ("fruit-yolo12n", "bifpn", [False]),
        ("fruit-yolo12n", "attention", ["eca", "cbam", "simam", "none"]),
    ]
    for value in values
}


def list_flags():
    """Map each command to its flags, its `FLAG=CHOICE` pairs and its positional arguments."""
    flags_by_command = {}
    for context in manual.iter_contexts():
        flags = flags_by_command[context.command_path] = []
        arguments = [
            parameter
            for parameter in context.command.params
            if parameter.param_type_name == "argument"
        ]
        flags += [f"argument {index + 1}" for index in range(len(arguments))]
        for parameter in context.command.params:
            names = [] if parameter in arguments else parameter.opts + parameter.secondary_opts
            choices = parameter.type_descriptor.choices or ()
            flags += names
            flags += [f"{(names or ['argument'])[0]}={choice}" for choice in choices]
    return flags_by_command


def list_key_paths(value, prefix=""):
    """Return the dotted path of every key in a JSON value. List indices are omitted."""
    if isinstance(value, list):
        return {path for item in value for path in list_key_paths(item, prefix)}
    if not isinstance(value, dict):
        return set()
    paths = {prefix + key for key in value}
    return paths.union(*(list_key_paths(item, f"{prefix}{key}.") for key, item in value.items()))


def hash_state_dict(variant):
    """Return the tensor count, and a digest of the keys and shapes in order.

    The order matters because a `.resume` file stores optimizer state by position.
    """
    from torch import nn

    from uavcv.nn.architectures import build_network

    def compute_shape(conv, inputs):
        side = -(-inputs.shape[2] // conv.stride[0])
        return inputs.new_zeros(len(inputs), conv.out_channels, side, side)

    name, switches = ARCHITECTURE_VARIANTS[variant]
    # Building a YOLO initializes it and runs it once. Neither affects the keys, and both are slow.
    with patch.multiple(nn.Conv2d, forward=compute_shape, reset_parameters=lambda conv: None):
        state_dict = build_network(name, 2, ModelConfig(**switches)).state_dict()
    lines = [f"{key} {list(tensor.shape)}" for key, tensor in state_dict.items()]
    return f"{len(lines)} {hashlib.sha256('\n'.join(lines).encode()).hexdigest()[:16]}"


# Command lines that print JSON, run in a copy of `stored/version-1` with `save_json_inputs`.
JSON_COMMANDS = [
    "info ortho.tif flight/0.jpg",
    "convert yolo --to coco -o coco/",
    "split land --ratio 50,50 --no-match -o split/",
    "split land --folds 2 --no-match -o folds/",
    "clean dirty.json -o cleaned/",
    "stats yolo",
    "lct build land -o site.lct",
    "lct info version-1.lct",
    "classify land/images/0.png -m version-1.lct -o map.tif",
    "eval objects.geojsonl --truth objects.geojsonl --tag model=a",
    "eval objects.geojsonl --truth objects.geojsonl --task masks",
    "eval objects.geojsonl --truth objects.geojsonl --task pixels",
    "eval objects.geojsonl --truth objects.geojsonl --task labels",
    "compare scores.json --rows model",
    "models card.onnx yolo11n",
    "export stock.pt --format openvino --data yolo -o exported/",
    "train detector yolo --weights stock.pt --epochs 1 -o model.onnx",
    "train classifier features.npz -o model.clf",
]


def save_json_inputs(run):
    """Write the synthetic inputs of `JSON_COMMANDS`. `run` runs a command line."""
    save_landcover_dataset("land", [make_class_map(80, 80, seed, 20) for seed in range(4)])
    CameraPose().save_photo("flight/0.jpg", make_scene(*SIZE, []))
    save_coco("dirty.json", {"empty.png": [{"bbox": [2, 2, 9, 9]}] * 2}, size=(32, 32))
    run("eval objects.geojsonl --truth objects.geojsonl --tag model=a -o scores.json")
