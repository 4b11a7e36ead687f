"""torch's own `replicate`, which `Trainer` calls where it sees two GPUs. Only the copy between devices is a stub."""

import importlib

import pytest
import torch
from support.models import IDS, logits, quantize, relative_error

replication = importlib.import_module("torch.nn.parallel.replicate")


@pytest.fixture
def replicate(monkeypatch):
    def copy(tensor, device):
        """Cuts it from a larger buffer, as the real broadcast does."""
        return torch.cat([tensor.new_zeros(1), tensor.flatten()]).to(device)[1:].view(tensor.shape)

    def replicate(model, *devices):
        def broadcast(tensors, _, detach=False):
            return [[copy(tensor, device) for tensor in tensors] for device in devices]

        monkeypatch.setattr(replication, "_broadcast_coalesced_reshape", broadcast)
        return replication.replicate(model, list(range(len(devices))))

    return replicate


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bert", "granitemoe"])
def test_a_replica_gives_the_models_logits_from_its_own_tensors(tiny, replicate, kind, caplog):
    model = quantize(tiny(kind), embedding_bits=4, int8_activations=False)
    expected = logits(model)
    _, replica = replicate(model, "cpu", "cpu")
    model.get_input_embeddings().qweight.zero_()
    assert relative_error(logits(replica), expected) < 1e-5 and replica.dtype == torch.float32
    assert not any("_fusion" in vars(module) for module in replica.modules()) and not caplog.text


def test_adapters_get_the_same_gradients_through_a_replica(tiny, replicate):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(quantize(tiny()), config).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    expected, found = (
        torch.autograd.grad(each(input_ids=IDS, labels=IDS).loss, trained) for each in (model, *replicate(model, "cpu"))
    )
    torch.testing.assert_close(found, expected)


def test_experts_run_on_the_replica_that_is_on_the_inputs_device(tiny, replicate):
    model, ran = quantize(tiny("granitemoe")), []
    name, layer = next((name, each) for name, each in model.named_modules() if type(each).__name__ == "QuantExperts")
    layer.register_forward_pre_hook(lambda module, _: ran.append(module.qweight.device.type))
    replicas = replicate(model, "cpu", "meta")
    holder, _, packed = name.rpartition(".")
    view = getattr(replicas[1].get_submodule(holder), packed.removeprefix("packed_"))
    torch.nn.functional.linear(torch.empty(3, view.shape[-1], device="meta"), view[0])
    assert ran[-1] == "meta"
