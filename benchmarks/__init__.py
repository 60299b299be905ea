"""Flashover beside its peers, in one run. docs/results has the commands and the figures."""

import sys
import types

# adv-lib imports visdom for plots that are never drawn here.
sys.modules.setdefault("visdom", types.ModuleType("visdom"))
