"""Bringing the descriptions in earlier checkpoints up to date."""

from typing import Any


def migrated(stored: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's `flashover` entry in today's format. The one given is left as it is."""
    if stored["format"] >= 2:
        return stored
    networks = {part: _unresized(network) for part, network in stored["networks"].items()}
    return {**stored, "model": _unresized(stored["model"]), "networks": networks}


def _unresized(description: Any, depth: int = 0) -> Any:
    """In format 1, a HubModel that kept its head took images of any size as they came, and may have trained so."""
    arguments = description.get("init_args") if isinstance(description, dict) else None
    if not isinstance(arguments, dict) or depth > 3:
        return description
    is_hub_model = str(description.get("class_path")).endswith(".hub.HubModel")
    if is_hub_model and not any(arguments.get(name) for name in ("size", "classes", "small_stem")):
        return {**description, "init_args": {**arguments, "size": "any"}}
    inner = {"network": _unresized(arguments["network"], depth + 1)} if "network" in arguments else {}
    return {**description, "init_args": arguments | inner}
