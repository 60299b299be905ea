"""The victim of the stored extraction, as a function."""

from pathlib import Path

from flashover.networks import load_network

asked = []


def ask(images):
    asked.extend(images)
    return load_network(Path(__file__).with_name("victim.ckpt"))(images).softmax(1)
