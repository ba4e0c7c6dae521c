"""What the schema's sections have in common: the types of values, variants, and pairs of alternative keys."""

from typing import Annotated, Any, ClassVar, Literal, Self, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

Auto = Literal["auto"]
Count = Annotated[int, Field(gt=0)]
Natural = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Share = Annotated[float, Field(gt=0, le=1)]
Probability = Annotated[float, Field(ge=0, le=1)]
Text = Annotated[str, Field(min_length=1)]


def key(default: Any, description: str) -> Any:
    """Makes a field. docs/config.md and configs/schema.json are generated from its description."""
    return Field(default, description=description)


def accepts(annotation: Any, kind: type) -> bool:
    return kind in (annotation, get_origin(annotation)) or any(accepts(part, kind) for part in get_args(annotation))


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    # Keys that give one quantity in different units: a later layer's key replaces its partner.
    alternatives: ClassVar[tuple[tuple[str, str], ...]] = ()
    # The key that picks a variant, and the keys that only some variants read, with their defaults.
    selector: ClassVar[str | None] = None
    variants: ClassVar[dict[str, dict[str, Any]]] = {}

    @classmethod
    def foreign_to(cls, variant: Any) -> set[str]:
        return {key for keys in cls.variants.values() for key in keys} - set(cls.variants.get(str(variant), ()))

    @classmethod
    def outdated_by(cls, variant: Any) -> set[str]:
        """Returns the keys of earlier layers that stop applying when a later layer switches to this variant."""
        return cls.foreign_to(variant)

    @model_validator(mode="before")
    @classmethod
    def _fill_variant_defaults(cls, values: Any) -> Any:
        if not (isinstance(values, dict) and cls.selector):
            return values
        defaults = cls.variants.get(str(values.get(cls.selector, cls.model_fields[cls.selector].default)), {})
        return values | {key: default for key, default in defaults.items() if values.get(key) is None}

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_stray_booleans(cls, value: Any, info: ValidationInfo) -> Any:
        # pydantic would take true for the number 1.
        items = value if isinstance(value, list | tuple) else [value]
        annotation = cls.model_fields[info.field_name or ""].annotation
        if any(isinstance(item, bool) for item in items) and not accepts(annotation, bool):
            raise ValueError("this key is not a switch (YAML reads yes, no, on and off as true and false)")
        return value

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        for first, second in self.alternatives:
            if getattr(self, first) is not None and getattr(self, second) is not None:
                raise ValueError(f"give {first} or {second}, not both")
        variant = getattr(self, self.selector) if self.selector else None
        for key in sorted(self.foreign_to(variant)):
            if getattr(self, key) is not None and getattr(self, key) is not False:
                users = " or ".join(name for name, keys in self.variants.items() if key in keys)
                raise ValueError(f"{key} does not apply to {variant}: remove it, or set {self.selector} to {users}")
        return self
