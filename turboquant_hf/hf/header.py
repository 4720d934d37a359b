"""The schema of a saved cache's JSON header: what each field may be, before any tensor is looked at."""

import json
import reprlib
from typing import Annotated, Any, Self

import torch
from pydantic import BaseModel, BeforeValidator, Field, StrictBool, ValidationError

from turboquant_hf.layout import Layout
from turboquant_hf.recipe import Recipe

SIDES = ("keys", "values")
NUMBERS = ("length", "latent", "blind", "refit_due")  # fields of an attention layer and of its `Store` alike
_FLOAT32 = torch.finfo(torch.float32)

Count = Annotated[int, Field(strict=True, ge=0, lt=2**63)]
Position = Annotated[int, Field(strict=True, ge=0, lt=2**31)]  # pins are int32
Step = Annotated[int, Field(strict=True, gt=0, lt=2**31)]


class Entry(BaseModel, extra="forbid"):
    """A field that is not known may change what the others mean, so it is refused."""


def _either(key: str, having: type[Entry], lacking: type[Entry]) -> BeforeValidator:
    """Tells two kinds of entry apart by a key, so that an error speaks of the kind that was meant."""
    return BeforeValidator(
        lambda entry: (having if isinstance(entry, dict) and key in entry else lacking).model_validate(entry)
    )


class ExactSide(Entry):
    start: Position
    width: Annotated[int, Field(strict=True, ge=0, lt=2**20)] | None = None


class PackedSide(ExactSide):
    layout: Layout
    first: Position
    starts: tuple[Position, ...] = Field(min_length=1)


Side = Annotated[ExactSide, _either("layout", PackedSide, ExactSide)]


class State(Entry):
    dtype: str
    shape: tuple[Count, ...]


class Layer(Entry):
    states: dict[str, State] | None = None


class AttentionLayer(Layer):
    length: Position
    latent: StrictBool
    blind: StrictBool
    refit_due: Count
    unmasked: Position = 0
    queries: list[tuple[Position, Position, Step]]
    query_scale: float = Field(strict=True, ge=_FLOAT32.min, le=_FLOAT32.max)
    keys: Side | None = None
    values: Side | None = None


class Header(Entry):
    model: dict[str, Any]
    recipe: Recipe
    max_cache_len: Annotated[int, Field(strict=True, gt=0)] | None
    layers: list[Annotated[Layer, _either("length", AttentionLayer, Layer)]]

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises a `ValueError` that names the first field at fault."""
        try:
            # pydantic's own parser refuses the escapes that stand for a path that is not UTF-8.
            return cls.model_validate(json.loads(text))
        except (json.JSONDecodeError, RecursionError) as error:
            raise ValueError(f"its header is damaged: {error}") from None
        except ValidationError as error:
            fault = error.errors()[0]
            place = ".".join(map(str, ("cache", *fault["loc"])))
            found = "" if isinstance(fault["input"], dict) else f" (found {reprlib.repr(fault['input'])})"
            raise ValueError(f"its header is damaged at {place}: {fault['msg']}{found}") from None
