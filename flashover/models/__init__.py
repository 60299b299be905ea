"""The user's model: its diagnosis, the remedies for what that finds, and faster copies."""
