from dataclasses import dataclass
from flashover.attacks.base import BudgetAttack


@dataclass(frozen=True)
class Audit(BudgetAttack):
    def search(self, search):
        pass
