"""What an attack may change: norms, bounds and the grid."""
