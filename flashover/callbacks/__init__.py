"""Callbacks for Lightning's Trainer."""

from flashover.callbacks.adversarial_training import AdversarialTraining
from flashover.callbacks.attack import AttackCallback, SpeechAttackCallback
from flashover.callbacks.checkpointing import AtomicCheckpointIO, LastCheckpoint

__all__ = ["AdversarialTraining", "AtomicCheckpointIO", "AttackCallback", "LastCheckpoint", "SpeechAttackCallback"]
