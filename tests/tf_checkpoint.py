"""Writes a DDPG checkpoint in TensorFlow 1's format, with TFLearn's layer names."""

import itertools
from pathlib import Path

import numpy as np

from distill.teachers.tensor_bundle import MAGIC, masked_crc


def varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def nested(number, content):
    return bytes([number << 3 | 2]) + varint(len(content)) + content


def block(records):
    body = b"".join(b"\0" + varint(len(k)) + varint(len(v)) + k + v for k, v in records)
    body += bytes(4) + (1).to_bytes(4, "little")
    return body + b"\0" + masked_crc(body + b"\0").to_bytes(4, "little")


def write_bundle(prefix, tensors):
    data, records = b"", [(b"", b"\x08\x01")]
    for name, array in sorted(tensors.items()):
        raw, shape = array.tobytes(), b"".join(nested(2, b"\x08" + varint(n)) for n in array.shape)
        place = b"\x20" + varint(len(data)) + b"\x28" + varint(len(raw))
        checksum = b"\x35" + masked_crc(raw).to_bytes(4, "little")
        records.append((name.encode(), b"\x08\x01" + nested(2, shape) + place + checksum))
        data += raw
    entries = block(records)
    top = block([(b"~", varint(0) + varint(len(entries) - 5))])
    footer = (varint(0) * 2 + varint(len(entries)) + varint(len(top) - 5)).ljust(40, b"\0") + MAGIC
    Path(f"{prefix}.index").write_bytes(entries + top + footer)
    Path(f"{prefix}.data-00000-of-00001").write_bytes(data)


def write_ddpg_checkpoint(prefix, states, widths, actions, critic_widths):
    """Returns the actor, with outputs in ±1, and the critic as numpy functions."""
    rng, tensors = np.random.default_rng(0), {}
    counters = {"FullyConnected": itertools.count(), "BatchNormalization": itertools.count()}

    def variables(kind, **arrays):
        scope = f"{kind}_{next(counters[kind])}".removesuffix("_0")
        tensors.update({f"{scope}/{k}": v.astype("f4") for k, v in arrays.items()})
        return arrays.values()

    def dense(i, o):
        return variables("FullyConnected", W=rng.normal(0, 0.5, (i, o)), b=rng.normal(size=o))

    def hidden(i, o):
        W, b = dense(i, o)
        names = "gamma", "beta", "moving_mean", "moving_variance"
        g, beta, mean, var = variables(
            "BatchNormalization", **{k: rng.uniform(0.1, 1, o) for k in names}
        )
        return lambda x: np.maximum((x @ W + b - mean) / np.sqrt(var + 1e-5) * g + beta, 0)

    def actor():
        layers = [hidden(i, o) for i, o in itertools.pairwise([states, *widths])]
        W, b = dense(widths[-1], actions)

        def act(x):
            for layer in layers:
                x = layer(x)
            return np.tanh(x @ W + b)

        return act

    def critic():
        features = [hidden(states, width) for width in critic_widths[:-1]][-1]
        (Ws, _), (Wa, ba) = dense(*critic_widths[-2:]), dense(actions, critic_widths[-1])
        W, b = dense(critic_widths[-1], 1)
        return lambda x, u: (np.maximum(features(x) @ Ws + u @ Wa + ba, 0) @ W + b)[:, 0]

    networks = actor(), actor(), critic(), critic()
    write_bundle(prefix, tensors)
    return networks[0], networks[2]
