"""The two sides of a whole job: a quantized model, and the bfloat16 one with the same values."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from anygemm.bench.check import WrongResult
from anygemm.bench.model_cases import TransformersCase
from anygemm.bench.torch_operands import Contender
from anygemm.forks import import_module
from anygemm.torch import dequantize_, generate, quantize_

# In typical results. A random model amplifies each layer's rounding, but a wrong layer gives an error of 1.4.
_SLACK = 0.6
# In typical logits, below the best one. A token that is drawn blindly from 1,000 or more lies over 3 below.
_TOKEN_SLACK = 1.0
_ADAPTED = ("q_proj", "v_proj", "up_proj", "down_proj")


class ModelWork:
    """Every layer is quantized, a language model's head too."""

    def __init__(self, case: TransformersCase, device: str) -> None:
        kind = getattr(import_module("transformers"), case.architecture)
        widths = {"hidden_size": case.k, "intermediate_size": case.n, "moe_intermediate_size": case.n}
        config = kind.config_class(**widths, num_hidden_layers=case.layers, **case.config)
        torch.manual_seed(0)
        with torch.device(device), warnings.catch_warnings(action="ignore"):  # That the embeddings stay.
            model = kind._from_config(config, dtype=torch.bfloat16).eval()
            self._tokens = torch.randint(5, config.vocab_size, (case.batch, case.m))
            self._ours = quantize_(model, case.format, (1, 128 if case.format.bits < 8 else -1), case.activations)
        self._case, self._plain = case, dequantize_(copy.deepcopy(self._ours))
        if case.job == "LoRA step":
            self._ours, self._plain = map(_with_adapters, (self._ours, self._plain))

    def ours(self) -> Contender:
        """The quantized model."""
        return Contender("anygemm", (), lambda: self._job(self._ours), self._check)

    def sku(self) -> None:
        """There are many products."""

    def peer(self) -> Contender:
        """The plain one."""
        return Contender("bfloat16", (), lambda: self._job(self._plain), self._check)

    def _job(self, model: Any) -> Callable[[], Any]:
        case, tokens = self._case, self._tokens
        if case.job == "LoRA step":
            return partial(_gradients, model, tokens)
        if case.job == "forward":
            options = {"logits_to_keep": 1} if model.can_generate() else {}
            return torch.no_grad()(lambda: model(tokens, **options)[0])  # type: ignore[no-any-return]
        loop = (
            model.generate if case.job == "model.generate" else partial(generate, model, compile="compiled" in case.job)
        )
        return partial(loop, tokens, min_new_tokens=case.new_tokens, max_new_tokens=case.new_tokens, pad_token_id=0)

    def _check(self, result: Any) -> None:
        if self._case.new_tokens:
            with torch.no_grad():
                logits = self._plain(result[:, :-1], logits_to_keep=self._case.new_tokens).logits.float()
            chosen = logits.gather(-1, result[:, self._case.m :, None])[..., 0]
            error = (logits.amax(-1) - chosen).mean() / logits.std() / _TOKEN_SLACK
        else:
            expected = self._job(self._plain)().float()
            error = (result - expected).norm() / expected.norm() / _SLACK
        if not error <= 1:
            raise WrongResult(f"the result is {error:.3g} times as far from the bfloat16 model's as rounding explains")


def _with_adapters(model: Any) -> Any:
    peft = import_module("peft")
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=list(_ADAPTED))).train()


def _gradients(model: Any, tokens: Any) -> Any:
    trained = [each for each in model.parameters() if each.requires_grad]
    return torch.nn.utils.parameters_to_vector(torch.autograd.grad(model(tokens, labels=tokens).loss, trained))
