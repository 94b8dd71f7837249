"""The masks and the cached keys that "fw" hands out behave as the default's plain tensors."""

import copy
import ctypes
import io
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch

import flashway as fw
import flashway.transformers
from tiny_models import IDS, PADDING, tiny_config, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:To copy construct")


def masks_of(implementation, compiled=False):
    """A function that runs a model, and gives the mask that its layer's hook has seen."""
    if compiled and torch.__version__ < (2, 16):
        pytest.skip("this torch.compile makes the default's own mask")
    model, seen = tiny_model(tiny_config("mistral", num_hidden_layers=1), implementation), []
    model.layers[0].register_forward_pre_hook(
        lambda _, args, kwargs: seen.append(kwargs["attention_mask"]), with_kwargs=True
    )
    run = torch.compile(model, fullgraph=True, backend="eager") if compiled else model
    return lambda: (run(IDS), seen.pop())[1]


def keys_of(implementation, cache=None):
    model = tiny_model(tiny_config("llama", num_hidden_layers=1), implementation)
    with torch.no_grad():
        return model(IDS, PADDING, past_key_values=cache).past_key_values.layers[0].keys


@pytest.fixture(scope="module", params=["mask", "compiled mask", "keys"])
def tensors(request):
    """A function that gives a tensor of ours that nothing has read, and the default's tensor."""
    if request.param == "keys":
        return lambda: keys_of("fw", fw.transformers.PagedCache()), keys_of(None).contiguous()
    return masks_of("fw", request.param != "mask"), masks_of(None)().contiguous()


def saved_and_loaded(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def written_through_numpy(tensor):
    tensor.numpy()[0] = 0
    return tensor.clone()


def reshaped_in_place(tensor):
    tensor.unsqueeze_(0).transpose_(0, 3)
    return tensor.shape, tensor.clone()


def given_other_data(tensor):
    tensor.data = torch.ones(2, dtype=tensor.dtype)
    return tensor.shape, tensor.clone()


USES = {
    "numpy": lambda x: x.numpy(),
    "numpy of detach": lambda x: x.detach().cpu().numpy(),
    "asarray": np.asarray,
    "tolist": lambda x: x.tolist(),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "torch.save": saved_and_loaded,
    "safetensors": lambda x: safetensors.torch.load(safetensors.torch.save({"x": x}))["x"],
    "data_ptr": lambda x: ctypes.string_at(x.data_ptr(), x.nbytes),
    "storage": lambda x: x.untyped_storage().tolist(),
    "NumPy's DLPack": np.from_dlpack,
    "PyTorch's DLPack": torch.from_dlpack,
    "form": lambda x: (x.shape, x.dtype, x.device, x.stride(), len(x)),
    "printing": lambda x: (repr(x), str(x), f"{x}"),
    "iteration": list,
    "share_memory_": lambda x: (x.share_memory_().is_shared(), x.clone()),
    "apply_": lambda x: x.apply_(lambda y: not y).clone(),
    "a write through NumPy": written_through_numpy,
    "a new shape": reshaped_in_place,
    "new data": given_other_data,
}


def as_values(result):
    if isinstance(result, torch.Tensor | np.ndarray):
        return type(result), result.dtype, result.tolist()
    return [as_values(x) for x in result] if isinstance(result, list | tuple) else result


@pytest.mark.parametrize("use", USES)
def test_as_a_plain_tensor(tensors, use):
    ours, default = tensors
    assert as_values(USES[use](ours())) == as_values(USES[use](default.clone()))


def test_code_that_reads_past_python_gets_the_values_or_an_error():
    assert torch.equal(torch.tensor(masks_of("fw")()), masks_of(None)())
    with pytest.raises(NotImplementedError, match="no data"):
        torch.tensor(masks_of("fw", compiled=True)()).tolist()


def test_as_an_argument_of_flashway(kernel_calls):
    want = keys_of(None)
    want = fw.attention(want, want, want, masks_of(None)(), layout="bhsd")
    keys, mask = keys_of("fw", fw.transformers.PagedCache()), masks_of("fw")()
    with kernel_calls(1):
        assert torch.equal(fw.attention(keys, keys, keys, mask, layout="bhsd"), want)
