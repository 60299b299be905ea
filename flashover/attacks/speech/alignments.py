"""Which symbol each frame should give."""

import itertools
from typing import Literal

import torch
from torch import Tensor

from flashover.extras import import_extra

Alignment = Literal["forced", "sparse", "mid", "dense"]


def spelled_out(tokens: list[int], blank: int) -> list[int]:
    """The tokens with a blank first and between doubles. A clip needs at least this many frames."""
    spelled = [blank]
    for before, token in itertools.pairwise([None, *tokens]):
        spelled += [blank, token] if token == before else [token]  # type: ignore[list-item]
    return spelled


def align(kind: Alignment, logits: Tensor, tokens: list[int], blank: int) -> Tensor:
    """A token for each frame. `forced` follows the model's best path; the others give each symbol an equal slot."""
    frames = len(logits)
    if kind == "forced" and tokens:
        forced_align = import_extra("torchaudio.functional", "speech").forced_align
        scores = logits.detach().float().log_softmax(1)[None].cpu()
        return forced_align(scores, torch.tensor([tokens]), blank=blank)[0][0].to(logits.device, torch.long)
    symbols = torch.tensor(spelled_out(tokens, blank))
    slot = frames // len(symbols)
    filled = {"sparse": 1, "mid": max(1, slot // 2)}.get(kind, slot)
    path = symbols[:, None].where(torch.arange(slot) < filled, blank).flatten()
    return torch.cat([path, path.new_full((frames - len(path),), blank)]).to(logits.device)
