"""`ag.torch.generate` gives what `model.generate` does. On the CPU, a step is called where a GPU would replay it."""

import functools
import gc
import threading
import weakref

import pytest
import torch
import transformers
from support.devices import cuda_torch
from support.families import TOKENS, build, inputs_of

import anygemm as ag
from anygemm.torch.hub import replaying, stand_ins, steps

pytestmark = pytest.mark.filterwarnings("ignore:these weights stay", "error:the step cannot")
LONG = {"max_position_embeddings": 1024, "initializer_range": 0.2}  # Large weights make the context matter.
PADDED = torch.tensor([[1] * 7, [0] * 3 + [1] * 4])


class Captures(list):
    device = "cpu"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def captures(request, monkeypatch):
    """An entry for each capture."""
    noted, capture = Captures(), steps.capture
    if request.param == "cuda":
        cuda_torch()
        noted.device = "cuda"
    else:
        monkeypatch.setattr(steps, "has_graphs", lambda _: True)

        def capture(trial, step, device):
            return step

    monkeypatch.setattr(steps, "capture", lambda *arguments: noted.append(1) or capture(*arguments))
    return noted


def quantized(captures, name="LlamaForCausalLM", **changes):
    return ag.torch.quantize_(build(name, **LONG | changes), "int8", (1, 32)).to(captures.device)


def agree(model, tokens=TOKENS, new=8, **options):
    options = {"max_new_tokens": new, "min_new_tokens": new} | options
    tokens = None if tokens is None else tokens.to(model.device)
    options = {name: each.to(model.device) if torch.is_tensor(each) else each for name, each in options.items()}
    torch.manual_seed(1)
    got = ag.torch.generate(model, tokens, **options)
    torch.manual_seed(1)
    options.pop("compile", None)
    expected = model.generate(tokens, **{"cache_implementation": "static", "disable_compile": True} | options)
    assert torch.equal(got, expected)
    return got


FAMILIES = pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("LlamaForCausalLM", {"num_key_value_heads": 1}),
        ("Gemma2ForCausalLM", {"sliding_window": 5}),
        ("Phi3ForCausalLM", {"sliding_window": 9}),
        ("GPT2LMHeadModel", {}),
        ("OPTForCausalLM", {}),
        ("FalconForCausalLM", {}),
        ("Qwen3MoeForCausalLM", {}),
        ("GptOssForCausalLM", {"sliding_window": 5, "max_position_embeddings": 131072}),
        ("DeepseekV3ForCausalLM", {}),
    ],
)


@FAMILIES
def test_greedy_tokens_of_padded_batches_and_other_lengths(name, changes, captures):
    model = quantized(captures, name, **changes)
    agree(model, attention_mask=PADDED)
    agree(model, TOKENS[:, :3], 12)
    agree(model, TOKENS.repeat(1, 2), 3)
    assert len(captures) == 1


@pytest.fixture
def prefills(monkeypatch):
    """The length of each prompt that runs with no graph. The step is not really compiled."""
    noted, prefill = [], transformers.GenerationMixin._prefill

    def noting(model, tokens, *others, **options):
        noted.append(tokens.shape[1])
        return prefill(model, tokens, *others, **options)

    monkeypatch.setattr(steps, "_compiled", lambda model: None)
    monkeypatch.setattr(transformers.GenerationMixin, "_prefill", noting)
    return noted


@FAMILIES
def test_short_prompts_of_any_length_replay_one_graph(name, changes, captures, prefills):
    model = quantized(captures, name, **changes)
    agree(model, TOKENS.repeat(1, 10), 2, compile=True)
    assert prefills == [32, 70, 70]  # The check's, ours and transformers' own.
    prefills.clear()
    agree(model, attention_mask=PADDED, compile=True)
    for length in (64, 1):
        agree(model, TOKENS.repeat(1, 10)[:, :length], 3, compile=True)
    assert (prefills, len(captures)) == ([7, 64, 1], 2)


def test_prompts_that_a_graph_would_get_wrong_run_as_they_are(captures, prefills):
    model = quantized(captures)
    agree(model, None, inputs_embeds=model.model.embed_tokens(TOKENS.to(model.device)).detach(), compile=True)
    assert len(captures) == 1
    norm = model.model.norm.forward
    model.model.norm.forward = lambda x: norm(x + x.flip(1))  # Tokens now see the padding behind them.
    agree(model, compile=True)
    assert prefills[-3:] == [7, 7, 7]


@pytest.mark.parametrize("factor", [-1, torch.nan])
def test_a_compiled_step_that_is_wrong_is_found_out(captures, monkeypatch, factor):
    def spoiled(model, **inputs):
        outputs = model(**inputs)
        outputs.logits *= factor
        return outputs

    monkeypatch.setattr(steps, "_compiled", lambda model: functools.partial(spoiled, model))
    with pytest.warns(UserWarning, match="compiled model computes other logits"):
        agree(quantized(captures), compile=True)


def test_sampling_takes_the_same_draws_and_rows_stop_one_by_one(captures):
    model = quantized(captures)
    free = agree(model, do_sample=True, top_k=9, temperature=2.0, repetition_penalty=1.3, num_return_sequences=2)
    assert not torch.equal(free[0], free[1])
    greedy = agree(model)
    ends = [int(greedy[0, 8]), int(greedy[1, 11])]
    assert agree(model, min_new_tokens=0, eos_token_id=ends).shape[1] < greedy.shape[1]


def test_the_cache_grows_and_few_are_kept(captures, monkeypatch):
    monkeypatch.setattr(replaying, "_LEAST_LENGTH", 8)
    monkeypatch.setattr(replaying, "_FIRST_TOKENS", 1)
    model = quantized(captures)
    for _ in range(2):
        agree(model, new=20, attention_mask=PADDED)
    assert len(captures) == 3
    agree(model, TOKENS.repeat(1, 6), 2, max_cache_len=10)
    for rows in range(3, 7):
        agree(model, TOKENS[:1].repeat(rows, 1), 1)
    assert len(replaying._KEPT[model].steps) == 4
    with pytest.raises(ag.InvalidProblem, match="changed while it generated"):
        agree(
            model,
            TOKENS[:1],
            streamer=Streamer(lambda: setattr(model.model.norm, "variance_epsilon", 0.1)),
            new=20,
            max_cache_len=10,
        )
    agree(model)


def test_scores_logits_and_a_cache_of_the_callers_own(captures):
    model, name = quantized(captures), steps.cache_argument(build("LlamaForCausalLM"))
    options = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    got, expected = (
        call(model, TOKENS.to(model.device), **options) for call in (ag.torch.generate, type(model).generate)
    )
    agree(model, TOKENS.flip(1))
    for key in ("sequences", "scores", "logits"):
        torch.testing.assert_close(got[key], expected[key], atol=1e-3, rtol=1e-3)
    more = [
        ag.torch.generate(model, each.sequences, max_new_tokens=3, **{name: each[name]}) for each in (got, expected)
    ]
    assert torch.equal(*more)


def test_embeddings_and_images_as_prompts(captures):
    model = quantized(captures)
    agree(model, None, inputs_embeds=model.model.embed_tokens(TOKENS.to(model.device)).detach())
    model = ag.torch.quantize_(build("LlavaForConditionalGeneration")).to(captures.device)
    agree(model, None, 4, **inputs_of(model), suppress_tokens=[47])
    assert len(captures) == 2


class Streamer:
    def __init__(self, action=lambda: None):
        self.seen, self.action = [], action

    def put(self, tokens):
        self.seen.append(tokens.tolist())
        if len(self.seen) == 3:
            self.action()

    def end(self):
        self.seen.append(None)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_streamers_and_their_exceptions(error, captures):
    def fail():
        raise error

    model = quantized(captures)
    agree(model, streamer=(streamer := Streamer()))
    assert streamer.seen[:10] == streamer.seen[10:]
    with pytest.raises(error):
        agree(model, streamer=Streamer(fail))
    agree(model)


def test_stop_strings(captures):
    from tokenizers import Tokenizer, decoders, models

    model, words = quantized(captures), Tokenizer(models.BPE({chr(65 + i): i for i in range(48)}, []))
    words.decoder = decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    stop = tokenizer.decode(agree(model, TOKENS[:1])[0, 9:11])
    assert agree(model, TOKENS[:1], stop_strings=stop, tokenizer=tokenizer).shape[1] <= 11


def test_a_changed_model_is_captured_again(captures):
    import peft

    model = quantized(captures)
    model.notes = []
    model.notes.append(model.notes)
    agree(model)
    with torch.inference_mode():
        model.model.norm.weight.data.neg_()  # The graph reads the new values.
        agree(model)
    assert len(captures) == 1
    for count, change in enumerate(
        [
            lambda: setattr(model.model.norm, "weight", torch.nn.Parameter(model.model.norm.weight.flip(0))),
            lambda: setattr(model.model.layers[0].self_attn, "scaling", 1.0),
            lambda: model.set_attn_implementation("eager"),
            lambda: ag.torch.dequantize_(model),
            model.double,
        ],
        2,
    ):
        change()
        agree(model)
        assert len(captures) == count
    adapters = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    model = peft.get_peft_model(quantized(captures), adapters).eval()
    adapted = agree(model)
    with model.disable_adapter():
        assert not torch.equal(agree(model), adapted)
    assert len(captures) == count + 2


@pytest.mark.parametrize("cache", ["dynamic", "static", "hybrid"])
def test_each_name_for_a_usual_cache_is_captured(captures, cache):
    agree(quantized(captures, "Gemma2ForCausalLM", sliding_window=5), cache_implementation=cache)
    assert len(captures) == 1


def test_what_cannot_be_captured_goes_to_transformers(captures):
    model, calls = quantized(captures), []
    agree(model, num_beams=2)
    agree(model, use_cache=False, cache_implementation=None)
    agree(ag.torch.quantize_(build("MambaForCausalLM")).to(captures.device), cache_implementation=None)
    agree(ag.torch.quantize_(build("T5ForConditionalGeneration")).to(captures.device), cache_implementation=None)
    model.model.norm.register_forward_hook(lambda *_: calls.append(1))
    agree(model)
    assert (len(calls), len(captures)) == (16, 0)


def test_a_step_that_reads_the_masks_length_is_found_out(captures):
    model = quantized(captures)
    prepare = model.prepare_inputs_for_generation

    def by_length(input_ids, attention_mask=None, inputs_embeds=None, **others):
        others["position_ids"] = torch.arange(attention_mask.shape[1], device=model.device)[None]
        return prepare(input_ids, attention_mask=attention_mask, **others)

    model.prepare_inputs_for_generation = by_length
    with pytest.warns(UserWarning, match="other logits"):
        agree(model, attention_mask=PADDED)
    agree(model, attention_mask=PADDED)


def test_two_threads(captures):
    model, tokens, results = quantized(captures), TOKENS.to(captures.device), []
    expected = agree(model, tokens.flip(1))
    inner = threading.Thread(
        target=lambda: results.append(ag.torch.generate(model, tokens.flip(1), max_new_tokens=8, min_new_tokens=8))
    )
    agree(model, streamer=Streamer(lambda: results or (inner.start(), inner.join())))
    assert torch.equal(results[0], expected)


def test_the_cpu_and_bad_arguments():
    agree(model := ag.torch.quantize_(build("LlamaForCausalLM")))
    assert model not in replaying._KEPT
    with pytest.raises(ag.InvalidProblem, match="model is a Linear"):
        ag.torch.generate(torch.nn.Linear(2, 2), TOKENS)
    with pytest.raises(ag.InvalidProblem, match="compile is 'yes'"):
        ag.torch.generate(model, TOKENS, compile="yes")


@pytest.mark.gpu
@pytest.mark.parametrize("captures", ["cuda"], indirect=True)
class TestGraphs:
    def test_moving_and_freeing(self, captures):
        model = quantized(captures)
        expected = agree(model)
        got = ag.torch.generate(model, TOKENS.cuda(), max_new_tokens=8, min_new_tokens=8, streamer=Streamer(model.cpu))
        assert torch.equal(got, expected)
        agree(model)
        assert model not in replaying._KEPT
        agree(model.cuda())
        keys = weakref.ref(replaying._KEPT[model].steps[0][1].states[0])
        del model
        gc.collect()
        assert keys() is None

    def test_models_that_come_and_go_leave_no_memory_behind(self, captures):
        def held_after_one():
            agree(quantized(captures, num_hidden_layers=1))
            gc.collect()
            return torch.cuda.memory_allocated()

        assert held_after_one() + 2**20 > max(held_after_one() for _ in range(2))

    def test_a_step_that_waits_for_the_gpu(self, captures):
        model = quantized(captures, rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
        with pytest.warns(UserWarning, match="cannot be captured"):
            agree(model, do_sample=True)

    @FAMILIES
    def test_compiled(self, captures, name, changes):
        model = quantized(captures, name, **changes)
        agree(model, attention_mask=PADDED, compile=True)
        torch._dynamo.reset()
        gc.collect()
        agree(model, TOKENS[:, :3], compile=True)
        assert len(captures) == 2  # The prompt's and the step's.


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_numbers_are_written_where_they_are_wanted(device):
    x = torch.arange(24.0).reshape(2, 4, 3).to(device)

    def results():
        numbers = [torch.tensor(each, device=device) for each in (0.5, 3, True, [1, 2])]
        return [*numbers, torch.tensor(1, dtype=torch.half), x[..., [-2], :], x[[0, 1], [3, 0]]]

    with stand_ins.NumbersOnDevice():
        got = results()
    torch.testing.assert_close(got, results(), rtol=0, atol=0)


@pytest.mark.parametrize("compile", [False, True])
def test_a_step_does_not_copy_the_cache_for_each_head(monkeypatch, compile):
    model = build("LlamaForCausalLM", **LONG, num_attention_heads=4, num_key_value_heads=2)
    monkeypatch.setattr(steps, "has_graphs", lambda _: True)
    monkeypatch.setattr(steps, "capture", lambda trial, step, device: step)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager", fullgraph=True))
    agree(model, attention_mask=PADDED, compile=compile)
    with torch.profiler.profile(record_shapes=True) as profile:
        ag.torch.generate(model, TOKENS, max_new_tokens=2, min_new_tokens=2, compile=compile)
    seen = [each.input_shapes for each in profile.events() if each.name == "aten::scaled_dot_product_attention"]
    assert [shape[1:3] for shape in seen[-1][:2]] == [[2, 2], [2, 256]]
    assert stand_ins.ALL_ATTENTION_FUNCTIONS["sdpa"] is stand_ins.sdpa_attention_forward
