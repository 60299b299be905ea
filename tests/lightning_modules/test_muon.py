import copy

import pytest
import torch

from flashover.errors import InputError
from flashover.lightning_modules import ConvMuon
from flashover.lightning_modules.muon import orthogonalised


def stepped(optimizer, gradients):
    (parameter,) = optimizer.param_groups[0]["params"]
    for gradient in gradients:
        parameter.grad = gradient.reshape(parameter.shape).clone()
        optimizer.step()
    return parameter.detach()


def zeros(*shape):
    return [torch.zeros(shape, requires_grad=True)]


@pytest.mark.parametrize("shape", [(8, 30), (30, 8), (1, 5)])
@pytest.mark.parametrize("scale", [1e-9, 1e4])
def test_a_step_keeps_the_singular_vectors_and_evens_out_the_values(shape, scale):
    left, values, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    seen = left.T @ orthogonalised(scale * left * torch.logspace(0, -1, len(values)) @ right) @ right.T
    assert 0.6 < seen.diagonal().min() <= seen.diagonal().max() < 1.25
    assert (seen - seen.diagonal().diag()).abs().max() < 0.1


def test_a_kernel_moves_as_pytorchs_muon_moves_its_matrix():
    gradients, settings = torch.randn(4, 6, 27), {"lr": 0.1, "weight_decay": 0.5, "momentum": 0.9}
    kernel = [torch.zeros(6, 3, 3, 3).to(memory_format=torch.channels_last).requires_grad_()]
    theirs = stepped(torch.optim.Muon(zeros(6, 27), **settings, adjust_lr_fn="match_rms_adamw"), gradients)
    assert (stepped(ConvMuon(kernel, **settings), gradients).flatten(1) - theirs).norm() < 0.05 * theirs.norm()


def test_a_vector_moves_as_under_adam():
    gradients = torch.randn(5, 7)
    theirs = stepped(torch.optim.Adam(zeros(7), 0.1, (0.9, 0.95)), gradients)
    torch.testing.assert_close(stepped(ConvMuon(zeros(7), 0.1, weight_decay=0.5), gradients), theirs)


@pytest.mark.parametrize("shape", [(7,), (3, 4)])
def test_it_resumes_from_its_state(shape):
    gradients, first = torch.randn(4, *shape), ConvMuon(zeros(*shape))
    second = ConvMuon([stepped(first, gradients[:2]).clone().requires_grad_()])
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert torch.equal(stepped(first, gradients[2:]), stepped(second, gradients[2:]))


def test_no_gradient_is_no_step_and_bad_settings_are_refused():
    assert not stepped(ConvMuon(zeros(3, 4)), torch.zeros(1, 3, 4)).any()
    with pytest.raises(InputError, match="momentum below 1"):
        ConvMuon(zeros(3), momentum=1)
