"""What modules, callbacks and data modules all need to know about a running Trainer."""
