"""Documents that are packed into a row give on "fw" what each gives alone."""

import pytest
import torch
import transformers
from transformers import masking_utils

import flashway as fw
import flashway.transformers
from problems import assert_near
from tiny_models import IDS, tiny_config, tiny_model

LENGTHS = (5, 1, 8)
DOCUMENTS = IDS[0].split(LENGTHS)
PACKED = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(
    [{"input_ids": document.tolist()} for document in DOCUMENTS]
)
del PACKED["labels"]
FORMS = {
    "collator": PACKED,
    "offsets": {name: PACKED[name] for name in ("input_ids", "cu_seq_lens_q", "cu_seq_lens_k")},
    "positions": {name: PACKED[name] for name in ("input_ids", "position_ids")},
}
EXTRAS = {
    "plain": {},
    "ones": {"attention_mask": torch.ones(1, 14, dtype=torch.long)},
    "no cache": {"use_cache": False},
}


def models(model_type):
    config = tiny_config(model_type)
    return tiny_model(config, "eager"), tiny_model(config, "fw")


def states_and_gradient(model, *batches):
    states = torch.cat([model(**inputs).last_hidden_state for inputs in batches], 1)
    return states, torch.autograd.grad(states.sin().sum(), model.get_input_embeddings().weight)[0]


def assert_kept_apart(eager, ours, **inputs):
    want = states_and_gradient(eager, *({"input_ids": x[None]} for x in DOCUMENTS))
    for got, wanted in zip(states_and_gradient(ours, inputs), want, strict=True):
        assert_near(got, wanted, 2e-4)


@pytest.mark.parametrize(
    "model_type", ["llama", "modernbert", "mistral", "gemma2", "gpt_oss", "llama4_text"]
)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("extras", EXTRAS)
def test_each_document_runs_as_if_alone(model_type, form, extras, kernel_calls, monkeypatch):
    eager, ours = models(model_type)
    sdpa_mask = masking_utils.sdpa_mask

    def not_for_ours(*arguments, **options):
        assert options["config"] is not ours.config, "a mask for every pair was made"
        return sdpa_mask(*arguments, **options)

    monkeypatch.setattr(masking_utils, "sdpa_mask", not_for_ours)
    with kernel_calls(4):
        assert_kept_apart(eager, ours, **FORMS[form], **EXTRAS[extras])


@pytest.mark.parametrize("model_type", ["gpt2", "opt", "bert", "gpt_neox", "phi", "qwen3"])
def test_other_models_follow_the_collator(model_type, kernel_calls):
    with kernel_calls(4):
        assert_kept_apart(*models(model_type), **PACKED)


@pytest.mark.parametrize("form", FORMS)
def test_with_checkpoints(form, kernel_calls):
    eager, ours = models("mistral")
    ours.train().gradient_checkpointing_enable({"use_reentrant": False})
    with kernel_calls(6):
        assert_kept_apart(eager, ours, **FORMS[form], **EXTRAS["ones"])


@pytest.mark.parametrize(
    ("model_type", "form"), [("mistral", "offsets"), ("llama4_text", "positions")]
)
def test_compiled(model_type, form, kernel_calls):
    eager, ours = models(model_type)
    ours.compile(fullgraph=True, backend="eager")
    with kernel_calls(4):
        assert_kept_apart(eager, ours, **FORMS[form], **EXTRAS["ones"])


@pytest.mark.parametrize("model_type", ["llama", "modernbert", "gemma2", "llama4_text"])
@pytest.mark.filterwarnings("ignore:flashway")
def test_calls_that_are_handed_back(model_type):
    with fw.profile() as profile:
        assert_kept_apart(*(model.double() for model in models(model_type)), **PACKED)
    assert (profile.calls, profile.fallbacks.keys()) == (0, {"float64"})


def test_a_call_of_forward_itself(kernel_calls):
    """That skips the model's hooks."""
    eager, ours = models("llama")
    with kernel_calls(2):
        got = ours.forward(**FORMS["positions"]).last_hidden_state
    assert_near(got[:, 6:], eager(DOCUMENTS[2][None]).last_hidden_state, 2e-4)


@pytest.mark.parametrize("model_type", ["llama", "gpt_oss"])
def test_an_empty_static_cache(model_type, kernel_calls):
    eager, ours = models(model_type)
    cache = transformers.StaticCache(ours.config, max_cache_len=20)
    with torch.no_grad(), kernel_calls(2):
        got = ours(**PACKED, past_key_values=cache).last_hidden_state
    assert_near(got, torch.cat([eager(x[None]).last_hidden_state for x in DOCUMENTS], 1), 2e-4)


def test_each_row_has_its_own_documents():
    eager, ours = models("mistral")
    positions = torch.stack([PACKED["position_ids"][0], torch.arange(14)])
    got = ours(IDS[:2], position_ids=positions).last_hidden_state
    assert_near(got[0, 6:], eager(IDS[:1, 6:]).last_hidden_state[0], 2e-4)
    assert_near(got[1], eager(IDS[1:2]).last_hidden_state[0], 2e-4)


NOT_PACKED = {
    "left padding": ([0, 0, 0, 1, 2, 3], torch.tensor([[0, 0, 1, 1, 1, 1]])),
    "right padding": ([0, 1, 2, 3, 0, 0], torch.tensor([[1, 1, 1, 1, 0, 0]])),
    "an image's tokens": ([0, 1, 1, 1, 2, 3], None),
    "a gap": ([0, 1, 2, 7, 8, 9], None),
    "another order": ([0, 3, 1, 0, 2, 4], None),
    "a mask of pairs": ([0, 1, 0, 1, 2, 3], torch.ones(1, 1, 6, 6, dtype=torch.bool).tril()),
}


@pytest.mark.parametrize("case", NOT_PACKED)
def test_other_positions_are_not_taken_for_packing(case, kernel_calls):
    positions, mask = NOT_PACKED[case]
    config = tiny_config("llama")
    with kernel_calls(2):
        want, got = (
            tiny_model(config, name)(IDS[:1, :6], mask, torch.tensor([positions])).last_hidden_state
            for name in (None, "fw")
        )
    assert_near(got, want, 2e-4)


@pytest.mark.parametrize(
    ("offsets", "message"), [([0, 5, 12], "ends at 12"), ([0, 9, 5, 14], "rise from 0")]
)
def test_offsets_that_do_not_fit_are_refused(offsets, message):
    offsets = torch.tensor(offsets)
    with pytest.raises(ValueError, match=message):
        models("llama")[1](IDS[:1], cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)
