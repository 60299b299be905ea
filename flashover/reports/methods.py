"""A paragraph for a paper's methods section, from what the records say was run."""

from flashover.evaluation.grouping import Evaluation
from flashover.evaluation.names import arguments, class_name
from flashover.evaluation.records import AttackRecords
from flashover.evaluation.worst_case import clean_accuracy
from flashover.metrics.evidence import budget_name, norm_name

# Each method's source, and the settings that a reader needs to repeat it.
_METHODS = {
    "FGSM": ("Goodfellow et al., 2015", ()),
    "PGD": ("Madry et al., 2018", ("steps", "step_size", "restarts")),
    "APGD": ("Croce and Hein, 2020", ("loss", "steps", "restarts")),
    "AutoAttack": ("Croce and Hein, 2020", ("version",)),
    "Square": ("Andriushchenko et al., 2020", ("queries",)),
    "CarliniWagnerL2": ("Carlini and Wagner, 2017", ("search_steps", "steps", "confidence")),
    "Szegedy": ("Szegedy et al., 2014", ()),
    "Audit": ("Flashover's adaptive ensemble of gradient-based and gradient-free attacks", ("effort",)),
    "MinimumNorm": ("Flashover's search for each sample's smallest perturbation", ("effort",)),
}


def methods(found: Evaluation) -> str:
    attacks = [attack for attack in found.attacks if attack.records]
    if not attacks:
        return ""
    samples = clean_accuracy(found).total
    *earlier, last = dict.fromkeys(_attack(attack, samples) for attack in attacks)
    versions = sorted({str(a.settings["versions"].get("flashover")) for a in attacks if a.settings.get("versions")})
    sentences = [
        f"We attacked {found.model} on {samples} {'' if found.labelled else 'unlabelled '}samples"
        f"{f' of {found.data}' if found.data else ''} with {'; '.join(earlier)}{'; and ' if earlier else ''}{last}, "
        f"using {' '.join(['Flashover', ' and '.join(versions)]).strip()}.",
        "Every example was checked again on the model itself, and a sample counts as robust only if "
        f"{'it is classified correctly' if found.labelled else 'its prediction is unchanged'} under every attack "
        "within the budget; intervals are Wilson's, at 95%.",
    ]
    for attack in attacks:
        if departures := attack.settings.get("departures"):
            sentences.append(f"Unlike the published method, {_name(attack)} here {'; '.join(departures)}.")
    return " ".join(dict.fromkeys(sentences))


def _name(attack: AttackRecords) -> str:
    method = class_name(attack.settings.get("attack"))
    return attack.name if method in ("", "FunctionAttack") else method


def _attack(attack: AttackRecords, samples: int) -> str:
    evidence, settings = attack.evidence, arguments(attack.settings.get("attack"))
    source, needed = _METHODS.get(_name(attack), ("", ()))
    told = [name for name in (*needed, "levels", "seed") if settings.get(name) is not None]
    details = [source, ", ".join(f"{name.replace('_', ' ')} {_plain(settings[name])}" for name in told)]
    bracket = "; ".join(filter(None, details))
    where = (
        f"in {norm_name(evidence.norm)}" if evidence.eps is None else f"at {budget_name(evidence.norm, evidence.eps)}"
    )
    count = len({record.index for record in attack.records})
    aim = ", targeted" * evidence.targeted + f", for {attack.goal}" * bool(attack.goal)
    aim += f", on {count} of them" * (count != samples)
    return f"{_name(attack)}{f' ({bracket})' if bracket else ''} {where}{aim}"


def _plain(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)
