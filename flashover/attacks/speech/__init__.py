"""Attacks on CTC speech recognition."""

from flashover.attacks.speech.attack import ClipResult, SpeechAttack

__all__ = ["ClipResult", "SpeechAttack"]
