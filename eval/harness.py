"""A model class for lm-evaluation-harness, named `turboquant`, whose every request reads the cache.

`python -m turboquant_hf.eval.harness` is the harness's own command line with the class registered.
"""

from typing import Any

import torch
from lm_eval.api.registry import register_model
from lm_eval.models.huggingface import HFLM
from torch import Tensor

from turboquant_hf.eval.feeding import STEP, stepped_logits
from turboquant_hf.eval.inputs import contender
from turboquant_hf.hf.running import CACHE_KEYWORD, check_ran


@register_model("turboquant")
class TurboQuantLM(HFLM):
    """`HFLM`, with `cache` naming what `--cache` names elsewhere, and `step` tokens fed at a time."""

    def __init__(self, pretrained: Any, cache: str = "auto", step: int = STEP, **kwargs: Any) -> None:
        super().__init__(pretrained, **kwargs)
        if self.backend != "causal":
            raise ValueError("the turboquant model class takes decoder-only models")
        self.contender, self.step = contender(str(cache), self.model.config), int(step)

    def _model_call(self, inps: Tensor, attn_mask: Tensor | None = None, labels: Tensor | None = None) -> Tensor:
        # The harness would score in one forward pass, which never reads a cache.
        mixed = self.mixed_precision_dtype
        with torch.autocast(self.device.type, dtype=mixed, enabled=mixed is not None):
            return torch.cat(list(stepped_logits(self.model, inps, self.contender.make(), self.step)), 1)

    def _model_generate(self, context: Tensor, max_length: int, stop: list[str], **generation_kwargs: Any) -> Tensor:
        cache = self.contender.make()
        sequences = super()._model_generate(context, max_length, stop, **{CACHE_KEYWORD: cache}, **generation_kwargs)
        check_ran(self.model, cache, sequences.shape[1] - 1)
        return sequences


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
