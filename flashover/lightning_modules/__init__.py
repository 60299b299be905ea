"""What a Trainer fits and tests."""

from flashover.lightning_modules.schedules import OneCycle
from flashover.lightning_modules.victim import Victim

__all__ = ["OneCycle", "Victim"]
