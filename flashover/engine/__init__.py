"""The loop that steps an attack's trajectories, and the referee."""
