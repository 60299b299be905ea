"""Callbacks for Lightning's Trainer."""

from flashover.callbacks.attack import AttackCallback
from flashover.callbacks.checkpointing import AtomicCheckpointIO, LastCheckpoint
from flashover.callbacks.speech import SpeechAttackCallback

__all__ = ["AtomicCheckpointIO", "AttackCallback", "LastCheckpoint", "SpeechAttackCallback"]
