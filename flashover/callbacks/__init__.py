"""Callbacks for Lightning's Trainer."""

from flashover.callbacks.attack import AttackCallback, SpeechAttackCallback
from flashover.callbacks.checkpointing import AtomicCheckpointIO, LastCheckpoint

__all__ = ["AtomicCheckpointIO", "AttackCallback", "LastCheckpoint", "SpeechAttackCallback"]
