"""Small ICC profiles, whose colours the tests can work out by hand."""

import struct

import numpy as np

D50 = (0.9642, 1.0, 0.8249)
SRGB = np.array([(0.4361, 0.2225, 0.0139), (0.3851, 0.7169, 0.0971), (0.1431, 0.0606, 0.7141)])
SPACES = {  # the XYZ of red, green and blue, and a gamma
    "p3": (np.array([(0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)]), 2.2),
    "adobe": (np.array([(0.6097, 0.3111, 0.0195), (0.2053, 0.6257, 0.0609), (0.1492, 0.0632, 0.7446)]), 2.2),
    "prophoto": (np.array([(0.7977, 0.2880, 0.0), (0.1352, 0.7119, 0.0), (0.0313, 0.0001, 0.8249)]), 1.8),
}


def light_of(srgb):
    values = np.asarray(srgb) / 255
    return np.where(values <= 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)


def in_space(srgb, space):
    """The same colours, as values of a wider space."""
    primaries, gamma = SPACES[space]
    light = (light_of(srgb) @ SRGB @ np.linalg.inv(primaries)).clip(0, 1)
    return np.rint(255 * light ** (1 / gamma)).astype(np.uint8)


def rgb_profile(space):
    primaries, gamma = SPACES[space]
    tags = {}
    for channel, primary in zip((b"r", b"g", b"b"), primaries, strict=True):
        tags |= {channel + b"XYZ": b"XYZ " + bytes(4) + _fixed(primary), channel + b"TRC": _curve(gamma)}
    return _profile(b"mntrRGB XYZ ", tags)


def grey_profile(gamma):
    return _profile(b"mntrGRAYXYZ ", {b"kTRC": _curve(gamma)})


def cmyk_profile():
    """A press whose every ink is grey: paper is white, and any full ink has a lightness of 50."""
    ramp = bytes(range(256))
    corners = bytes([255, 128, 128]) + bytes([128, 128, 128]) * 15
    table = b"mft1" + bytes(4) + bytes([4, 3, 2, 0]) + _fixed(np.eye(3).ravel()) + 4 * ramp + corners + 3 * ramp
    return _profile(b"prtrCMYKLab ", {b"A2B0": table})


def _fixed(values):
    return np.rint(np.multiply(values, 65536)).astype(">i4").tobytes()


def _curve(gamma):
    return b"curv" + struct.pack(">4xIH2x", 1, round(256 * gamma))


def _profile(kind, tags):
    tags = tags | {b"wtpt": b"XYZ " + bytes(4) + _fixed(D50)}
    offset = 132 + 12 * len(tags)
    table = b""
    for name, content in tags.items():
        table += struct.pack(">4sII", name, offset, len(content))
        offset += len(content)
    header = struct.pack(">I4xI12s12x4s28x12s48xI", offset, 0x02100000, kind, b"acsp", _fixed(D50), len(tags))
    return header + table + b"".join(tags.values())
