"""Whatever runs with a model's default attention runs on "fw", and says so if it gains nothing."""

import copy
import io
import warnings

import onnxruntime
import pytest
import torch
import transformers

import flashway as fw
import flashway.transformers
from problems import assert_near
from tiny_models import IDS, IS_OLDER, PADDING, tiny_config, tiny_inputs, tiny_model


def models(model_type):
    config = tiny_config(model_type)
    return tiny_model(config), tiny_model(config, "fw")


def our_warnings(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return [str(x.message) for x in caught if str(x.message).startswith("flashway")]


@pytest.mark.parametrize(
    ("model_type", "name"),
    [("gpt_neo", "GPTNeo"), ("bloom", "Bloom"), ("git", "Git")],
)
def test_a_model_with_its_own_attention_says_so_once(model_type, name):
    def build_and_run_twice():
        model = tiny_model(tiny_config(model_type), "fw", transformers.AutoModelForCausalLM)
        model(IDS)
        model(IDS)

    before = sum(fw.stats().fallbacks.values())
    (message,) = our_warnings(build_and_run_twice)
    assert f'{name}ForCausalLM cannot use "fw"' in message
    assert sum(fw.stats().fallbacks.values()) == before + 2


def test_a_model_whose_calls_are_all_handed_back_says_so_once():
    default, ours = (model.double() for model in models("llama"))
    with fw.profile() as profile:
        (message,) = our_warnings(lambda: [ours(IDS) for _ in range(2)])
    assert "LlamaModel" in message
    assert "float64" in message
    assert (profile.calls, profile.fallbacks.keys()) == (0, {"float64"})
    assert torch.equal(ours(IDS, PADDING)[0], default(IDS, PADDING)[0])


@pytest.mark.parametrize("model_type", ["llama", "clip", "bart", "whisper"])
def test_a_model_that_is_served_says_nothing(model_type, kernel_calls):
    def build_and_run():
        model = tiny_model(tiny_config(model_type), "fw")
        model(**tiny_inputs(model))

    with kernel_calls():
        assert our_warnings(build_and_run) == []


@pytest.mark.skipif("inkling2_text" not in transformers.CONFIG_MAPPING, reason="it is too new")
def test_only_the_layers_with_an_unserved_argument_are_handed_back():
    with fw.profile() as profile:
        want, got = (model(IDS, PADDING)[0] for model in models("inkling2_text"))
    assert profile.calls
    assert profile.fallbacks.keys() == {"the argument sinks"}
    assert_near(got, want, 2e-4)


def test_a_model_can_be_switched_copied_and_pickled(kernel_calls):
    model = tiny_model(tiny_config("llama"))
    want = model(IDS, PADDING)[0]
    model.set_attn_implementation("fw")
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    for ours in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        with kernel_calls(2):
            assert_near(ours(IDS, PADDING)[0], want)
    model.set_attn_implementation("sdpa")
    with kernel_calls(0):
        assert our_warnings(lambda: model(IDS)) == []


def test_a_saved_model_loads_on_fw(tmp_path, kernel_calls):
    default, ours = models("llama")
    ours.save_pretrained(tmp_path)
    assert "fw" not in (tmp_path / "config.json").read_text()
    loaded = transformers.AutoModel.from_pretrained(tmp_path, attn_implementation="fw")
    with kernel_calls(2):
        assert_near(loaded(IDS, PADDING)[0], default(IDS, PADDING)[0])


class States(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask):
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        return self.model(ids, mask, position_ids=positions, use_cache=False).last_hidden_state


@pytest.mark.parametrize("model_type", ["llama", "bert", "gemma2"])
def test_export_to_onnx(model_type):
    """The file is run with other padding than it was exported with."""
    default, ours = (States(model).eval() for model in models(model_type))
    with fw.profile() as profile:
        program = torch.onnx.export(ours, (IDS, PADDING), verbose=False)
    assert profile.fallbacks.keys() == {"export to ONNX"}
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    mask = PADDING[[2, 0, 0]]
    (got,) = session.run(None, {"ids": IDS.numpy(), "mask": mask.numpy()})
    assert_near(got, (ours if model_type == "gemma2" else default)(IDS, mask), 2e-4)


@pytest.mark.skipif(IS_OLDER, reason="its own masks cannot be traced for TorchScript")
@pytest.mark.parametrize("model_type", ["bert", "llama"])
def test_the_legacy_export_to_onnx_raises_no_alarm(model_type):
    """The file is run with other sizes and padding than it was exported with."""
    default, ours = (States(model).eval() for model in models(model_type))
    file, names = io.BytesIO(), ["ids", "mask"]
    axes = {name: {0: "batch", 1: "tokens"} for name in names}
    with warnings.catch_warnings(record=True) as caught, fw.profile() as profile:
        warnings.simplefilter("always")
        torch.onnx.export(
            ours, (IDS, PADDING), file, dynamo=False, input_names=names, dynamic_axes=axes
        )
    assert profile.fallbacks.keys() == {"tracing for TorchScript"}
    assert [str(x) for x in caught if x.filename.startswith(fw.__path__[0])] == []
    assert [str(x) for x in caught if "flashway" in str(x.message)] == []
    ids, mask = IDS[1:, :9], PADDING[[2, 0], :9]
    session = onnxruntime.InferenceSession(file.getvalue())
    (got,) = session.run(None, {"ids": ids.numpy(), "mask": mask.numpy()})
    assert_near(got, default(ids, mask), 2e-4)


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_any_length(strict, kernel_calls):
    default, ours = (States(model) for model in models("llama"))
    tokens = {1: torch.export.Dim.DYNAMIC}
    program = torch.export.export(
        ours, (IDS, PADDING), dynamic_shapes=(tokens, tokens), strict=strict
    )
    inputs = IDS[:, :9], PADDING[:, 2:11]
    with kernel_calls(2):
        assert_near(program.module()(*inputs), default(*inputs), 2e-4)


@pytest.mark.parametrize("model_type", ["llama", "bert", "gpt_oss"])
def test_gradients_by_torch_func(model_type, kernel_calls):
    def gradient(model):
        def loss(embeddings):
            return model(inputs_embeds=embeddings, attention_mask=PADDING)[0].sin().sum()

        return torch.func.grad(loss)(model.get_input_embeddings()(IDS).detach())

    default, ours = (
        tiny_model(tiny_config(model_type, experts_implementation="eager"), name)
        for name in (None, "fw")
    )
    with kernel_calls():
        assert_near(gradient(ours), gradient(default), 2e-4)


def test_gradients_for_each_row_by_vmap(kernel_calls):
    def gradients(model):
        def loss(weights, ids):
            return torch.func.functional_call(model, weights, ids[None])[0].sin().sum()

        weights = {name: x.detach() for name, x in model.named_parameters()}
        return torch.vmap(torch.func.grad(loss), (None, 0))(weights, IDS)["embed_tokens.weight"]

    default, ours = models("llama")
    with kernel_calls():
        assert_near(gradients(ours), gradients(default), 2e-4)


@pytest.mark.filterwarnings("ignore:flashway")
def test_tensors_without_values():
    model = models("llama")[1]
    inputs = {"input_ids": IDS, "position_ids": torch.arange(14)[None], "use_cache": False}
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True) as mode:
        assert model(**{**inputs, "input_ids": mode.from_tensor(IDS)})[0].shape == (3, 14, 32)
    on_meta = model.to("meta")(IDS.to("meta"), position_ids=inputs["position_ids"].to("meta"))
    assert on_meta[0].shape == (3, 14, 32)


def test_autocast(kernel_calls):
    with torch.autocast("cpu"), kernel_calls(2):
        want, got = (model(IDS, PADDING)[0] for model in models("llama"))
    assert got.dtype == want.dtype
    assert_near(got, want, 0.03)
