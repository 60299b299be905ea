"""Defences that only hide a model from attacks, each with the stand-in that someone who knows the trick would use."""
