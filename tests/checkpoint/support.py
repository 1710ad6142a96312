"""Small runs that save and resume, and the means to harm their files."""

import json
import struct
import sys
from functools import partial
from unittest import mock

import torch
from safetensors.torch import load_file

import bluefog_lite as bf
from bluefog_lite.cli import bluefog
from tests.support.training import flat, network, sgd, train

close = partial(torch.testing.assert_close, rtol=0, atol=1e-12)


def export(folder, *flags):
    output = folder.with_suffix(".safetensors")
    with mock.patch.object(sys, "argv", ["bluefog", "export", str(folder), str(output), *flags]):
        assert bluefog.main() == 0
    return load_file(output)


def start(folder, **options):
    model = network()
    optimizer = bf.DistributedOptimizer(sgd(model), model, compression="1bit")
    return model, optimizer, bf.CheckpointManager(folder, model, optimizer, **options)


def save_steps(folder, steps, **options):
    """On one rank, train and save some steps. Return the parameters after each."""
    model, optimizer, manager = start(folder, **options)
    values = {}
    with manager:
        for step in steps:
            train(model, optimizer, [step], bf.rank())
            manager.save(step)
            values[step] = flat(model)
    return values


def resume(folder):
    model, _, manager = start(folder)
    return manager.resume()["step"], flat(model)


def names_in(folder):
    return sorted(each.name for each in folder.iterdir())


def alter_a_weight(file):
    """Overwrite the bytes of one weight in a rank's file."""
    weight = torch.load(file, weights_only=True)["models"][0]["0.weight"][0, 0].item()
    data = file.read_bytes()
    assert struct.pack("d", weight) in data
    file.write_bytes(data.replace(struct.pack("d", weight), struct.pack("d", 5e9), 1))


def as_released(folder):
    """Give all checkpoints in a folder the manifests of older versions."""
    for file in folder.rglob("checkpoint.json"):
        keys = "ranks", "folder", "format", "lost", "sharding", "has_groups"
        entries = json.loads(file.read_text())
        file.write_text(json.dumps({key: entries[key] for key in keys if key in entries}))
