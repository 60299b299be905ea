"""Attacks on classifiers. Each is a frozen object of settings: `attack(model, inputs, labels)` gives a result."""

from flashover.attacks.apgd import APGD
from flashover.attacks.audit import Audit
from flashover.attacks.autoattack import AutoAttack
from flashover.attacks.base import Attack, BudgetAttack, MinimisingAttack
from flashover.attacks.carlini_wagner import CarliniWagnerL2
from flashover.attacks.generator import GeneratorAttack
from flashover.attacks.label_only import LabelOnly
from flashover.attacks.minimum_norm import MinimumNorm
from flashover.attacks.outside import FunctionAttack
from flashover.attacks.patch import Patch
from flashover.attacks.pgd import FGSM, PGD
from flashover.attacks.result import AttackResult
from flashover.attacks.speech import SpeechAttack
from flashover.attacks.square import Square
from flashover.attacks.szegedy import Szegedy
from flashover.models.prepared import PreparedModel
from flashover.models.service import Service

__all__ = [
    "APGD",
    "FGSM",
    "PGD",
    "Attack",
    "AttackResult",
    "Audit",
    "AutoAttack",
    "BudgetAttack",
    "CarliniWagnerL2",
    "FunctionAttack",
    "GeneratorAttack",
    "LabelOnly",
    "MinimisingAttack",
    "MinimumNorm",
    "Patch",
    "PreparedModel",
    "Service",
    "SpeechAttack",
    "Square",
    "Szegedy",
]
