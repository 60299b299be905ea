"""Other libraries' attacks, each as a function `(model, inputs, labels) -> adversarial`."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import foolbox
import pyautoattack
import torchattacks
from adv_lib import attacks as adv_lib
from pyautoattack.autopgd_base import APGDAttack, APGDAttack_targeted
from pyautoattack.square import SquareAttack
from torch import Tensor, nn

from benchmarks.harness import ORDER

Peer = Callable[[nn.Module, Tensor, Tensor], Tensor]


def _foolbox(attack: Any, **budget: float) -> Peer:
    return lambda model, x, y: attack.run(foolbox.PyTorchModel(model, (0, 1), x.device), x, y, **budget)


def _torchattacks(kind: Any, **settings: Any) -> Peer:
    return lambda model, x, y: kind(model, **settings)(x, y)


def _part_of_autoattack(kind: Any, **settings: Any) -> Peer:
    return lambda model, x, y: kind(model, device=x.device, **settings).perturb(x, y)


def fgsm(eps: float) -> dict[str, Peer]:
    return {
        "Foolbox": _foolbox(foolbox.attacks.FGSM(), epsilon=eps),
        "torchattacks": _torchattacks(torchattacks.FGSM, eps=eps),
    }


def pgd(eps: float, steps: int) -> dict[str, Peer]:
    step = 2.5 * eps / steps
    return {
        "Foolbox": _foolbox(foolbox.attacks.LinfPGD(abs_stepsize=step, steps=steps), epsilon=eps),
        "torchattacks": _torchattacks(torchattacks.PGD, eps=eps, alpha=step, steps=steps),
        "adv-lib": lambda model, x, y: adv_lib.pgd_linf(model, x, y, eps, steps=steps, absolute_step_size=step),
    }


def apgd(eps: float, steps: int) -> dict[str, Peer]:
    return {
        "adv-lib": partial(adv_lib.apgd, eps=eps, norm=math.inf, n_iter=steps, loss_function="ce"),
        "AutoAttack": _part_of_autoattack(APGDAttack, eps=eps, n_iter=steps),
    }


class _OnTheMargin(APGDAttack_targeted):
    def dlr_loss_targeted(self, x: Tensor, y: Tensor) -> Tensor:
        return (x.gather(1, self.y_target[:, None]) - x.gather(1, y[:, None]))[:, 0]


def mm3(eps: float, norm: str = "linf") -> dict[str, Peer]:
    """Gao et al. (2022): 20 steps of targeted APGD on the plain margin, toward each of the three likeliest classes."""
    settings = {"eps": eps, "norm": norm.capitalize(), "n_iter": 20, "n_target_classes": 3, "seed": 0}
    return {"MM3": _part_of_autoattack(_OnTheMargin, **settings)}


def square(eps: float, queries: int) -> dict[str, Peer]:
    return {"AutoAttack": _part_of_autoattack(SquareAttack, eps=eps, n_queries=queries)}


def autoattack(eps: float, norm: str = "linf") -> dict[str, Peer]:
    def attack(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
        settings = {"device": inputs.device, "eps": eps, "norm": norm.capitalize(), "seed": 0, "version": "standard"}
        return pyautoattack.AutoAttack(model, **settings).run_standard_evaluation(inputs, labels)[0]

    return {"AutoAttack": attack}


def carlini_wagner(search_steps: int, steps: int) -> dict[str, Peer]:
    return {
        "adv-lib": partial(adv_lib.carlini_wagner_l2, binary_search_steps=search_steps, max_iterations=steps),
        "Foolbox": _foolbox(foolbox.attacks.L2CarliniWagnerAttack(search_steps, steps, stepsize=0.01)),
    }


def minimum_norm(setting: str, steps: int) -> dict[str, Peer]:
    """adv-lib's attacks for a norm, or for `8-bit`."""
    if setting == "8-bit":
        return {"DDN": partial(adv_lib.ddn, steps=steps, levels=256)}
    order = ORDER[setting]
    # FMN's paper takes larger steps in L∞.
    found = {"FMN": partial(adv_lib.fmn, norm=order, steps=steps, **{"α_init": 10 if setting == "linf" else 1})}
    if setting != "l2":
        return found | {"PDPGD": partial(adv_lib.pdpgd, norm=order, num_steps=steps)}
    others = {"PDGD": partial(adv_lib.pdgd, num_steps=steps), "ALMA": partial(adv_lib.alma, num_steps=steps)}
    return found | others | {"DDN": partial(adv_lib.ddn, steps=steps, levels=None)}
