"""Bringing records of format 1, which held no verdicts and no evidence, up to format 2."""

from typing import Any

from flashover.metrics.evidence import same_budget

_NOTES_OF_FAILURE = ("Some of the outside attack's examples", "Some samples were never fooled")


def upgrade(about: dict[str, Any], rows: list[dict[str, str]]) -> None:
    """Changes the contents of `attack.json` and the rows of `samples.csv` in place."""
    speech, targeted = about.pop("kind") == "speech", any(row["target"] for row in rows)
    for row in rows:
        success, label = row["success"].lower() == "true", row["label"]
        right = not success or float(row["distance"]) > 0 if speech else row["clean_prediction"] == label
        row |= {
            "clean_correct": str(right),
            "broken": str(success if speech else row["adversarial_prediction"] != label),
        }
    doubts = [note for note in about["notes"] if note.startswith(_NOTES_OF_FAILURE)]
    if about["eps"] is None and not doubts and any(row["success"].lower() == "false" for row in rows):
        doubts = ["Some samples were never fooled. With no budget, that is the attack's failure."]
    if None not in (about["eps"], about["threshold"]) and not same_budget(about["eps"], about["threshold"]):
        about["notes"].append(f"It was asked for figures at {about['threshold']:.4g}, which it had not searched.")
        about["threshold"] = None
    bounds = about["settings"].get("attack", {}).get("init_args", {}).get("bounds", (0, 1))
    about |= {"targeted": targeted, "doubts": doubts, "reliable": not doubts, "magnitude": max(map(abs, bounds))}
    texts = ["label", "clean_prediction", "adversarial_prediction", *["target"] * targeted]
    about |= {"minimal": not speech, "goal": "transcript" if speech else "", "text_columns": texts if speech else []}
