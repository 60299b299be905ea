"""From a clip's logits, (frames, symbols), to text."""

from importlib.util import find_spec
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from flashover.extras import import_extra
from flashover.networks.alphabet import Alphabet

Decoder = Literal["greedy", "beam", "either", "both"]
_PRIVATE_USE = 0xF0000


def greedy(logits: Tensor, alphabet: Alphabet) -> str:
    return alphabet.best_path(logits)


def has_beam_search() -> bool:
    """Its library has no wheel for Windows."""
    return find_spec("fast_ctc_decode") is not None


def beam(logits: Tensor, alphabet: Alphabet, width: int) -> str:
    """Prefix beam search, with no language model."""
    search = import_extra("fast_ctc_decode", "speech").beam_search
    # The library wants the blank first, and one character for each symbol.
    order = [alphabet.blank, *(token for token in range(logits.shape[1]) if token != alphabet.blank)]
    probabilities = logits.detach().float().softmax(1)[:, order].cpu().contiguous().numpy()
    found, _ = search(probabilities, [chr(_PRIVATE_USE + token) for token in order], width, 0.0)
    return alphabet.decode(ord(character) - _PRIVATE_USE for character in found)


def log_likelihood(logits: Tensor, tokens: list[int], blank: int) -> Tensor:
    """The log-probability of a text, summed over its alignments."""
    # On the host, since Apple's GPUs lack CTC, and CUDA's has no deterministic backward pass.
    text, scores = torch.tensor([tokens], dtype=torch.long), logits.log_softmax(1)[:, None].cpu()
    frames, length = torch.tensor([len(logits)]), torch.tensor([len(tokens)])
    return -F.ctc_loss(scores, text, frames, length, blank, "sum", zero_infinity=True).to(logits.device)
