"""The schema of a saved cache's JSON header: what each field may be, before any tensor is looked at."""

import json
import reprlib
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, StrictBool, ValidationError

from turboquant_hf.format.layout import Layout
from turboquant_hf.format.methods import METHODS
from turboquant_hf.recipe import Recipe

SIDES = ("keys", "values")

Count = Annotated[int, Field(strict=True, ge=0, lt=2**63)]
Position = Annotated[int, Field(strict=True, ge=0, lt=2**30)]  # kernels count in int32
# Bounded, since a tensor with no elements can claim any size for its other axes.
Size = Annotated[int, Field(strict=True, ge=0, lt=2**20)]


class Entry(BaseModel, extra="forbid"):
    """A field that is not known may change what the others mean, so it is refused."""


def either(key: str, having: type[Entry], lacking: type[Entry]) -> BeforeValidator:
    """Tells two kinds of entry apart by a key, so that an error speaks of the kind that was meant."""
    return BeforeValidator(
        lambda entry: (having if isinstance(entry, dict) and key in entry else lacking).model_validate(entry)
    )


def _known(method: str) -> str:
    if method not in METHODS:
        raise ValueError(f"the methods are {', '.join(METHODS)}")
    return method


class SavedLayout(Entry):
    width: Size
    bits: tuple[Size, ...]
    method: Annotated[str, AfterValidator(_known)]
    sketch: StrictBool = False

    @classmethod
    def of(cls, layout: Layout) -> Self:
        return cls(width=layout.width, bits=layout.bits, method=layout.method.name, sketch=layout.sketch)

    @property
    def layout(self) -> Layout:
        return Layout(self.width, self.bits, METHODS[self.method], self.sketch)


class State(Entry):
    dtype: str
    shape: tuple[Count, ...]


class Layer(Entry):
    states: dict[str, State] | None = None


class AttentionLayer(Layer):
    length: Position
    latent: StrictBool
    blind: StrictBool


class Header[Layers](Entry):
    model: dict[str, Any]
    recipe: Recipe
    max_cache_len: Annotated[int, Field(strict=True, gt=0)] | None
    layers: list[Layers]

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
