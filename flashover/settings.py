"""A frozen group of settings that checks itself."""

import math
from dataclasses import dataclass, fields
from fractions import Fraction
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Union, get_args, get_origin

from jsonargparse.typing import register_type

from flashover.errors import require


class _Ratio(float):
    """Lets any LightningCLI read 8/255 where a `Size` is expected. What it reads is a plain float."""


register_type(
    _Ratio,
    serializer=float,
    deserializer=lambda text: float(Fraction(str(text).replace(" ", ""))),
    deserializer_exceptions=(ValueError, ZeroDivisionError),
    type_check=lambda value, _: isinstance(value, float),
)
if TYPE_CHECKING:
    Size = float
else:
    Size = float | _Ratio


def _alternatives(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) is Union else (kind,)


@dataclass(frozen=True)
class Settings:
    positive: ClassVar[tuple[str, ...]] = ()
    """The settings that must be above zero."""

    def __post_init__(self) -> None:
        for setting in fields(self):
            value, kinds = getattr(self, setting.name), _alternatives(setting.type)
            if setting.name == "norm" and isinstance(value, str):  # the field writes Linf and L2
                object.__setattr__(self, "norm", value := value.lower())
            choices = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
            if choices and not isinstance(value, Settings):
                require(value in choices, f"{setting.name} must be one of {', '.join(choices)}, not {value!r}.")
            if setting.name in self.positive and value is not None:
                require(0 < value < math.inf, f"{setting.name} must be above zero, not {value}.")

    def identity(self) -> dict[str, Any]:
        """Plain data that tells these settings from any others."""
        settings = {setting.name: getattr(self, setting.name) for setting in fields(self)}
        plain = {k: v if isinstance(v, int | float | str | tuple | None) else repr(v) for k, v in settings.items()}
        return {"class_path": f"{type(self).__module__}.{type(self).__qualname__}", "init_args": plain}
