"""A short prompt as a graph of its own. Launched one by one, its kernels take as long as ten compiled steps."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from transformers.modeling_outputs import CausalLMOutput

from anygemm.torch.hub.steps import DecoderStep, constants_in, is_close

_MOST_TOKENS = 128  # Of all rows. So few take little longer than reading the weights does.
_LONGEST_CACHE = 4096  # Attention reads all of it, and may copy it for each head.


class PromptStep(DecoderStep):
    """It fills a step's empty cache. Prompts are padded on the right, where no token looks and decoding writes."""

    def __init__(self, model: Any, step: DecoderStep, width: int) -> None:
        super().__init__(model, len(step.tokens), step.length, width)
        self.cache, self._last = step.cache, self.tokens.new_zeros(1)

    def run(self, tokens: Any, given: Mapping[str, Any]) -> Any:
        """What `model._prefill` does."""
        assert self.replay
        self._load(tokens, given)
        self.replay()
        torch._foreach_add_([layer.cumulative_length for layer in self.cache.layers], tokens.shape[1])
        return CausalLMOutput(logits=self.logits[:, None])

    def capture_and_check(self, model: Any, tokens: Any, config: Any, given: Mapping[str, Any]) -> bool:
        """Whether it gives the model's own logits for the end of this prompt, with padding behind it."""
        tokens, *ends = (
            None if each is None else each[:, -(self.width // 2) :]
            for each in (tokens, given.get("attention_mask"), given["position_ids"])
        )
        given = {**given, "attention_mask": ends[0], "position_ids": ends[1]}
        expected = model._prefill(tokens, config, given).logits[:, -1]
        self._load(tokens, given)
        self.capture(model, {**constants_in(given), "logits_to_keep": self._last, "is_first_iteration": True}, False)
        return is_close(self.run(tokens, given).logits[:, -1], expected)

    def _load(self, tokens: Any, given: Mapping[str, Any]) -> None:
        last = tokens.shape[1] - 1
        columns = torch.arange(self.width, device=tokens.device).clamp_max(last)
        self.tokens.copy_(tokens[:, columns])
        self._last.fill_(last)
        self.start(0, given.get("attention_mask"), given["position_ids"][:, columns].expand_as(self.tokens))


def captured_prompt(
    model: Any, step: DecoderStep, tokens: Any, config: Any, given: Mapping[str, Any]
) -> PromptStep | None:
    """None if prompts must run as they are. It leaves anything in the cache."""
    width = min(_MOST_TOKENS // len(tokens), step.length)
    constants = constants_in(given)
    others = {name for name, each in given.items() if name not in constants and each is not step.cache}
    is_text = others - {"attention_mask"} == {"position_ids"} and getattr(given["position_ids"], "ndim", 0) == 2
    if not is_text or constants.get("logits_to_keep") != 1 or width < 2 or step.length > _LONGEST_CACHE:
        return None
    prompt = PromptStep(model, step, width)
    try:
        return prompt if prompt.capture_and_check(model, tokens, config, given) else None
    except torch.OutOfMemoryError:
        raise
    except Exception:  # Only time is lost. An error that is not the graph's comes again when the prompt runs.
        return None
