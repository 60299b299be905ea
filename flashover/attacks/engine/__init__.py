"""Everything under an attack that is not its algorithm."""
