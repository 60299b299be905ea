"""L-BFGS with a separate history and line search for each row, at one model call a step."""

from collections.abc import Callable

import torch
from torch import Tensor

from flashover.engine.rows import Stepped
from flashover.threats.vectors import TINY, dot, length

_HISTORY = 6


class LBFGSRows(Stepped):
    accepted: Tensor
    value: Tensor
    slope: Tensor
    """The last point that was accepted, with its loss and gradient."""
    direction: Tensor
    step_size: Tensor
    moves: Tensor
    turns: Tensor
    """The latest changes of the point and of the gradient."""


def reset(rows: LBFGSRows, start: Tensor) -> None:
    rows.accepted, rows.slope, rows.direction = start, torch.zeros_like(start), torch.zeros_like(start)
    rows.value, rows.step_size = rows.full(torch.inf), rows.full(1)
    rows.moves = rows.turns = start.new_zeros(len(start), _HISTORY, start.shape[1])


def advance(
    rows: LBFGSRows, trial: Tensor, value: Tensor, gradient: Tensor, keep: Callable[[Tensor], Tensor]
) -> Tensor:
    """Accepts `trial` or backs off from it, and returns the next one. `keep` projects a point into the box."""
    move, turn = trial - rows.accepted, gradient - rows.slope
    accept = value <= rows.value + 1e-4 * dot(rows.slope, move)
    learn = (accept & (dot(move, turn) > 1e-8 * length(move) * length(turn)))[..., None]
    rows.moves = torch.where(learn, torch.cat([move[:, None], rows.moves[:, :-1]], 1), rows.moves)
    rows.turns = torch.where(learn, torch.cat([turn[:, None], rows.turns[:, :-1]], 1), rows.turns)
    rows.accepted, rows.slope = torch.where(accept, trial, rows.accepted), torch.where(accept, gradient, rows.slope)
    rows.value = torch.where(accept, value, rows.value)
    free = keep(rows.accepted - 1e-3 * rows.slope.sign()) != rows.accepted
    rows.direction = torch.where(accept, -_inverse_hessian_times(rows, rows.slope * free) * free, rows.direction)
    rows.step_size = torch.where(accept, (4 * rows.step_size).clamp_max(1), rows.step_size / 4)
    rows.done = rows.done | (rows.step_size < 1e-5)
    return keep(rows.accepted.addcmul(rows.step_size, rows.direction))


def _inverse_hessian_times(rows: LBFGSRows, gradient: Tensor) -> Tensor:
    pairs = [
        (move, turn, dot(move, turn)) for move, turn in zip(rows.moves.unbind(1), rows.turns.unbind(1), strict=True)
    ]
    result, shares = gradient, []
    for move, turn, curvature in pairs:
        shares.append(dot(move, result) / curvature.clamp_min(TINY))
        result = result.addcmul(shares[-1], turn, value=-1)
    _, turn, curvature = pairs[0]
    result = result * torch.where(curvature > 0, curvature / dot(turn, turn), 1 / length(gradient).clamp_min(TINY))
    for (move, turn, curvature), share in zip(reversed(pairs), reversed(shares), strict=True):
        result = result.addcmul(share - dot(turn, result) / curvature.clamp_min(TINY), move)
    return result
