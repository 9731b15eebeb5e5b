"""Synthetic DNG files with known contents, written from the DNG specification."""

import struct
from pathlib import Path

import numpy as np
import tifffile

BLACK, WHITE = 1024, 16383
BAYER = ((0, 1), (1, 2))
X_TRANS = np.array(
    [list(map(int, row)) for row in ("110112", "112110", "201021", "112110", "110112", "021201")]
)
_TO_XYZ = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])
# A sensor with channel crosstalk, which is twice as sensitive to green as to red.
_MIXING = np.array([[0.75, 0.2, 0.05], [0.1, 0.75, 0.15], [0.02, 0.28, 0.7]])
_NEUTRAL = np.array([0.5, 1, 0.625])
XMP = """<?xpacket begin="" id="W5M0MpCehiHzreSzNTczkc9d"?><x:xmpmeta xmlns:x="adobe:ns:meta/">
<rdf:Description drone-dji:GpsLatitude="+46.8425" drone-dji:GpsLongitude="-91.9944"
 drone-dji:RelativeAltitude="+40.0" drone-dji:GimbalYawDegree="+30"
 drone-dji:GimbalPitchDegree="-90"
 drone-dji:GimbalRollDegree="0" drone-dji:CalibratedFocalLength="200.0"
 drone-dji:CalibratedOpticalCenterX="64.0" drone-dji:CalibratedOpticalCenterY="48.0"
 drone-dji:DewarpData="2020-01-01;200.0,202.0,-2.0,4.0,-0.2,0.1,0,0,0" drone-dji:DewarpFlag="0"/>
</x:xmpmeta>"""


def pack_opcode(opcode_id, data, flags=1):
    return struct.pack(">4I", opcode_id, 0x01030000, flags, len(data)) + data


def pack_gain_map(gains, size, corner=(0, 0), pitch=1):
    """`gains` has shape (rows, columns, planes), and its grid spans the whole image."""
    rows, columns, planes = gains.shape
    header = struct.pack(">10I", *corner, size[1], size[0], 0, planes, pitch, pitch, rows, columns)
    grid = struct.pack(">4dI", 1 / (rows - 1), 1 / (columns - 1), 0, 0, planes)
    return pack_opcode(9, header + grid + gains.astype(">f4").tobytes())


def pack_warp(*planes):
    return pack_opcode(
        1, struct.pack(">I", len(planes)) + np.append(planes, (0.5, 0.5)).astype(">f8").tobytes()
    )


def _to_rationals(values):
    return [part for value in np.ravel(values) for part in (round(value * 10**6), 10**6)]


def save_dng(
    path, linear, shading=1.0, pattern=BAYER, crop=None, opcodes=None, margin=0, tags=(), **options
):
    """`linear` is linear sRGB. With no `pattern`, every pixel has all three colors."""
    camera = (linear.astype(np.float32) @ (_MIXING.T * _NEUTRAL).astype(np.float32)) * shading
    height, width = camera.shape[:2]
    entries = [
        (50706, "B", 4, (1, 4, 0, 0)),
        (50708, "s", 0, "Synthetic"),
        (271, "s", 0, "Test"),
        (272, "s", 0, "Synthetic"),
    ]
    entries += [
        (50721, "2i", 9, _to_rationals(_NEUTRAL[:, None] * _MIXING @ np.linalg.inv(_TO_XYZ)))
    ]
    entries += [
        (50778, "H", 1, 21),
        (50728, "2I", 3, _to_rationals(_NEUTRAL)),
        (700, "B", len(XMP), XMP.encode()),
        *tags,
    ]
    planes = 3 if pattern is None else 1
    entries += [(50714, "H", planes, (BLACK,) * planes), (50717, "H", planes, (WHITE,) * planes)]
    if pattern is not None:
        side = len(pattern)
        colors = np.tile(np.array(pattern, np.uint8), (height // side + 1, width // side + 1))[
            :height, :width
        ]
        camera = np.take_along_axis(camera, colors[..., None], axis=2)[..., 0]
        entries += [
            (33421, "H", 2, (side, side)),
            (33422, "B", side**2, np.ravel(pattern).tolist()),
        ]
    values = np.rint(BLACK + camera.clip(0, 1) * (WHITE - BLACK)).astype(np.uint16)
    if margin:
        values = np.pad(values, margin, constant_values=BLACK)
        entries += [(50829, "I", 4, (margin, margin, margin + height, margin + width))]
    if crop:
        entries += [(50719, "I", 2, crop[:2]), (50720, "I", 2, crop[2:])]
    for stage, stage_opcodes in (opcodes or {}).items():
        data = struct.pack(">I", len(stage_opcodes)) + b"".join(stage_opcodes)
        entries += [({1: 51008, 2: 51009, 3: 51022}[stage], 7, len(data), data)]
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    photometric_options = (
        {"photometric": 34892, "planarconfig": "contig"}
        if pattern is None
        else {"photometric": 32803}
    )
    tifffile.imwrite(
        path,
        values,
        subfiletype=0,
        metadata=None,
        extratags=entries,
        **photometric_options,
        **options,
    )
    return path
