"""What a Trainer fits and tests."""

from flashover.lightning_modules.advexgan import AdvExGAN
from flashover.lightning_modules.extraction import Extraction
from flashover.lightning_modules.extraction.views import Views
from flashover.lightning_modules.muon import ConvMuon
from flashover.lightning_modules.schedules import OneCycle, TwoStageCosine
from flashover.lightning_modules.speech import SpeechVictim
from flashover.lightning_modules.victim import Victim

__all__ = ["AdvExGAN", "ConvMuon", "Extraction", "OneCycle", "SpeechVictim", "TwoStageCosine", "Victim", "Views"]
