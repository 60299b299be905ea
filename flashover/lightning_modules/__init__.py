"""What a Trainer fits and tests."""

from flashover.lightning_modules.extraction import Extraction
from flashover.lightning_modules.extraction.views import Views
from flashover.lightning_modules.schedules import OneCycle, TwoStageCosine
from flashover.lightning_modules.victim import Victim

__all__ = ["Extraction", "OneCycle", "TwoStageCosine", "Victim", "Views"]
