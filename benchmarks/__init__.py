"""Flashover beside its peers, in one run. docs/benchmarks.md and docs/timings.md have the commands and the figures."""

import sys
import types

# adv-lib imports visdom for plots that are never drawn here.
sys.modules.setdefault("visdom", types.ModuleType("visdom"))
