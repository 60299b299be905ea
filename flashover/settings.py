"""A frozen group of settings that checks itself."""

import math
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal, get_args, get_origin

from flashover.errors import require


@dataclass(frozen=True)
class Settings:
    positive: ClassVar[tuple[str, ...]] = ()
    """The settings that must be above zero."""

    def __post_init__(self) -> None:
        for setting in fields(self):
            value, kinds = getattr(self, setting.name), (setting.type, *get_args(setting.type))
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
