"""Whole jobs on a GPU: models of transformers with random weights, through the calls that users write."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from anygemm.bench.cases import Case
from anygemm.formats.table import Format

Job = Literal["model.generate", "ag.torch.generate", "ag.torch.generate compiled", "forward", "LoRA step"]

# By name: transformers' class, the feed-forward width and the model's own, and the rest of its config.
_MODELS: dict[str, tuple[str, int, int, dict[str, int]]] = {
    "Llama 3 8B": (
        "LlamaForCausalLM",
        14336,
        4096,
        {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 8192},
    ),
    "Qwen3-30B-A3B": (
        "Qwen3MoeForCausalLM",
        768,
        2048,
        {"num_experts": 128, "num_experts_per_tok": 8, "head_dim": 128, "vocab_size": 1024},
    ),
    "BERT-base": ("BertModel", 3072, 768, {}),
}


@dataclass(frozen=True, slots=True, kw_only=True)
class TransformersCase(Case):
    """`batch` sequences of `m` tokens, with `format` weights, beside the bfloat16 model in the same call.

    `note` names the model, `n` is its feed-forward width and `k` its own. A job that generates is timed by the token.
    """

    job: Job
    architecture: str
    layers: int
    activations: str | None = None
    new_tokens: int = 0
    config: Mapping[str, Any] = field(default_factory=dict, hash=False)

    @property
    def name(self) -> str:
        formats = f"{self.activations} x {self.format}" if self.activations else self.format
        size = f"{self.new_tokens} tokens" if self.new_tokens else f"{self.batch}x{self.m} tokens"
        return f"model {self.note}, {self.layers} layers, {formats}: {self.job}, {size}"

    @property
    def operations(self) -> int:
        return 0


def _case(model: str, layers: int, job: Job, format: Format, target: float | None, m: int = 16, **more: Any) -> Case:
    architecture, n, k, config = _MODELS[model]
    return TransformersCase(
        format, m, n, k, target, model, job=job, architecture=architecture, layers=layers, config=config, **more
    )


MODEL_CASES = (
    _case("Llama 3 8B", 32, "model.generate", Format.int4, 1.1, new_tokens=32),
    _case("Llama 3 8B", 32, "model.generate", Format.int8, 1.0, new_tokens=32, activations="int8"),
    _case("Llama 3 8B", 32, "ag.torch.generate", Format.int4, None, new_tokens=128),
    _case("Llama 3 8B", 32, "ag.torch.generate compiled", Format.int4, None, new_tokens=128),
    _case("Llama 3 8B", 32, "forward", Format.int8, 1.5, 4096, activations="int8"),
    _case("Llama 3 8B", 32, "forward", Format.int4, 1.25, 4096, activations="e4m3"),
    _case("Llama 3 8B", 8, "LoRA step", Format.int4, 1.0, 1024, batch=2),
    _case("Qwen3-30B-A3B", 4, "model.generate", Format.int4, 1.1, new_tokens=32),
    _case("Qwen3-30B-A3B", 4, "forward", Format.int4, 1.1, 2048),
    _case("BERT-base", 12, "forward", Format.int8, 1.1, 256, batch=128, activations="int8"),
)
