"""PEFT, Trainer and TRL on a quantized base. The reference is the same recipe on its dequantized twin."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.models import IDS, load, logits, quantize, relative_error
from torch import nn
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from hf_quant_plugin import QuantConfig, report
from hf_quant_plugin.integration.address import how_to_install
from hf_quant_plugin.integration.peft.base_record import BASE_KEY
from hf_quant_plugin.nn.experts import stack_views
from hf_quant_plugin.nn.layer import QuantLayer

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:.*pin_memory")

ROWS = [{"input_ids": ids, "labels": ids} for ids in torch.arange(128).mul(7).remainder(120).view(16, 8).tolist()]


slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """TRL reports each trainer to the Hub."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)


def exact(folder, **options):
    """Rounding to nearest is the quickest to load."""
    return quantize(folder, int8_activations=False, **{"method": "rtn", "fuse": False, **options})


def lora(**options):
    """Both factors start random, so that the adapter has an effect at once."""
    return peft.LoraConfig(**{"r": 4, "target_modules": "all-linear", "init_lora_weights": False, **options})


def adapted(model, config=None):
    torch.manual_seed(3)
    return peft.get_peft_model(model, config or lora())


def gradients(model):
    torch.manual_seed(4)
    model.train()(input_ids=IDS, labels=IDS).loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}


def assert_close(found, expected, tolerance=1e-4):
    assert found.keys() == expected.keys() and expected
    assert (
        relative_error(*(torch.cat([each[name].flatten() for name in found]) for each in (found, expected))) < tolerance
    )


def learned(model):
    return {name: tensor.detach() for name, tensor in model.named_parameters() if tensor.requires_grad}


RECIPES = {
    "lora": lora,
    "dora": lambda: lora(use_dora=True),
    "dora with dropout": lambda: lora(use_dora=True, lora_dropout=0.2),
    "a saved head": lambda: lora(modules_to_save=["lm_head"]),
    "a saved block": lambda: lora(target_modules=".*(q_proj|c_attn)", modules_to_save=["mlp"]),
    "embeddings": lambda: lora(target_modules=["embed_tokens", "wte"]),
    "ia3": lambda: peft.IA3Config(init_ia3_weights=False),
    "a prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}


@pytest.mark.filterwarnings("ignore:.*(tie|embedding)")
@pytest.mark.parametrize("kind", [pytest.param("llama", marks=slow), "gpt2"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_an_adapter_learns_as_on_the_dense_twin_and_reloads(tiny, tmp_path, caplog, kind, recipe):
    model, twin = (exact(tiny(kind), embedding_bits=8) for _ in range(2))
    model, twin = adapted(model, RECIPES[recipe]()), adapted(twin.dequantize(), RECIPES[recipe]())
    assert_close(gradients(model), gradients(twin))

    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.eval().save_pretrained(tmp_path)
    again = peft.PeftModel.from_pretrained(exact(tiny(kind), embedding_bits=8), tmp_path)
    assert relative_error(logits(again), logits(model)) < 1e-5 < relative_error(logits(twin.eval()), logits(model))
    assert "no adapter" not in caplog.text and "trained on a base" not in caplog.text


TIED_RECIPES = {
    "trainable tokens": lambda: lora(trainable_token_indices=[5, 17]),
    "tokens of both": lambda: lora(trainable_token_indices={"embed_tokens": [5, 17], "lm_head": [5, 17]}),
    "tokens alone": lambda: peft.TrainableTokensConfig(token_indices=[5, 17]),
    "tied lora": lambda: lora(target_modules=["embed_tokens"], ensure_weight_tying=True),
    "a tied copy": lambda: lora(modules_to_save=["embed_tokens"], ensure_weight_tying=True),
    "a tied copy of the head": lambda: lora(modules_to_save=["lm_head"], ensure_weight_tying=True),
}


@pytest.mark.filterwarnings("ignore:.*(tie|embedding)")
@pytest.mark.parametrize("recipe", TIED_RECIPES)
def test_a_head_that_is_tied_to_a_packed_embedding_is_trained_with_it(tiny, tmp_path, recipe):
    def base():
        return exact(tiny(tie_word_embeddings=True), bits=8, embedding_bits=8)

    model, twin = adapted(base(), TIED_RECIPES[recipe]()), adapted(base().dequantize(), TIED_RECIPES[recipe]())
    assert_close(gradients(model), gradients(twin))
    for each in (model, twin):
        torch.optim.SGD(each.eval().parameters(), lr=0.1).step()
    expected = logits(twin)
    assert relative_error(logits(model), expected) < 1e-4

    model.save_pretrained(tmp_path / "adapter")
    assert relative_error(logits(peft.PeftModel.from_pretrained(base(), tmp_path / "adapter")), expected) < 1e-4
    merged = model.merge_and_unload()
    assert relative_error(logits(merged), logits(twin.merge_and_unload())) < 0.05
    merged.save_pretrained(tmp_path / "merged")
    assert torch.equal(logits(exact(tmp_path / "merged")), logits(merged))


def test_an_adapter_that_the_first_release_saved_still_loads(caplog):
    saved = Path(__file__).parents[1] / "saved"
    expected = load_file(saved / "adapter-1.expected.safetensors")
    source = saved / "command-1" / "source"
    model = peft.PeftModel.from_pretrained(exact(source, bits=3), saved / "adapter-1")
    with torch.no_grad():
        assert relative_error(model(expected["ids"]).logits, expected["logits"]) < 1e-5
    assert "trained on a base" not in caplog.text
    peft.PeftModel.from_pretrained(exact(source), saved / "adapter-1")
    assert "QuantConfig(method='rtn', bits=3," in caplog.text


def test_a_reloaded_and_fused_base_trains_alike(tiny, tmp_path):
    quantize(tiny()).save_pretrained(tmp_path)
    base = load(tmp_path)
    base.generate(IDS, max_new_tokens=2)
    model, twin = adapted(base), adapted(load(tmp_path).dequantize())
    assert_close(gradients(model), gradients(twin))
    assert relative_error(logits(model.eval()), logits(twin.eval())) < 0.03  # activations are int8 again


def test_lora_trains_around_packed_experts(tiny, tmp_path):
    model, twin = adapted(exact(tiny("mixtral")), lora(target_modules=["q_proj", "o_proj"])), exact(tiny("mixtral"))
    assert_close(gradients(model), gradients(adapted(twin.dequantize(), lora(target_modules=["q_proj", "o_proj"]))))
    model = adapted(exact(tiny("mixtral"))).eval()
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(exact(tiny("mixtral")), tmp_path)), logits(model))


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_lora_trains_on_packed_experts(tiny, tmp_path, kind):
    if not any(stack_views(base := exact(tiny(kind)))):
        pytest.skip("this release holds each expert in a module of its own")
    options = {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj", "experts.gate_up_proj"]}
    model, twin = adapted(base, lora(**options)), adapted(exact(tiny(kind)).dequantize(), lora(**options))
    found = gradients(model)
    assert_close(found, gradients(twin))
    assert sum("experts" in name and gradient.any() for name, gradient in found.items()) == 8
    assert relative_error(logits(model.eval()), logits(twin.eval())) < 1e-5 and any(stack_views(model))
    model.save_pretrained(tmp_path)
    fused = peft.PeftModel.from_pretrained(exact(tiny(kind), fuse=True), tmp_path)
    fused.generate(IDS, max_new_tokens=2)
    assert relative_error(logits(fused), logits(twin)) < 1e-4
    assert relative_error(logits(model.dequantize() and model.merge_and_unload()), logits(twin)) < 1e-4


def test_an_adapter_loads_the_base_that_it_records(tiny, tmp_path, caplog):
    model = adapted(quantize(tiny(), bits=3, group_size=32), lora(task_type="CAUSAL_LM")).eval()
    model.save_pretrained(tmp_path)
    for auto in (peft.AutoPeftModelForCausalLM, AutoModelForCausalLM):
        assert relative_error(logits(auto.from_pretrained(tmp_path)), logits(model)) < 1e-5
    assert "was trained on" not in caplog.text
    card = (tmp_path / "README.md").read_text()
    assert "AutoPeftModelForCausalLM.from_pretrained" in card and how_to_install() in card


def test_model_code_reads_the_true_weight_through_an_adapter(tiny):
    model, twin = exact(tiny("mamba")), exact(tiny("mamba")).dequantize()
    model, twin = (adapted(each, lora(target_modules=["dt_proj", "x_proj"])) for each in (model, twin))
    assert relative_error(logits(model), logits(twin)) < 1e-5


@pytest.mark.parametrize("options", [{}, {"use_dora": True, "lora_dropout": 0.1}], ids=["lora", "dora"])
def test_backward_keeps_no_dense_weight(tiny, options):
    def saved_matrices(base):
        model, saved = adapted(base, lora(**options)).train(), []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda t: t):
            model(input_ids=IDS, labels=IDS)
        return [t for t in saved if t.is_floating_point() and sorted(t.shape) == [96, 100]]

    assert saved_matrices(load(tiny(), dtype=torch.bfloat16))
    assert not saved_matrices(quantize(tiny(), torch.bfloat16))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("reentrant", [False, True])
def test_preparing_for_kbit_training_checkpoints_and_keeps_the_weights(tiny, reentrant):
    model = exact(tiny(), dtype=torch.bfloat16, embedding_bits=8)
    before = logits(model)
    peft.prepare_model_for_kbit_training(model, True, {"use_reentrant": reentrant})
    assert torch.equal(logits(model), before) and not learned(model)
    calls = []
    model.model.layers[0].self_attn.q_proj.register_forward_pre_hook(lambda *_: calls.append(1))
    found = gradients(adapted(model))
    assert len(calls) == 2
    assert_close(found, gradients(adapted(exact(tiny(), dtype=torch.bfloat16, embedding_bits=8))))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_gives_the_fp32_gradients_roughly(tiny, dtype):
    model = adapted(exact(tiny())).train()
    with torch.autocast("cpu", dtype):
        output = model(input_ids=IDS, labels=IDS)
        assert model.base_model.model.model.layers[0].mlp.up_proj.base_layer(torch.ones(1, 96)).dtype == dtype
    output.loss.backward()
    found = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert_close(found, gradients(adapted(exact(tiny()).dequantize())), 0.05)


def test_several_adapters_switch_mix_and_turn_off(tiny):
    def outputs(base):
        model = adapted(base).eval()
        model.add_adapter("second", lora(target_modules=["v_proj", "down_proj"]))
        found = [logits(model.eval())]
        model.set_adapter("second")
        found += [logits(model), model(input_ids=IDS, adapter_names=["default", "__base__"]).logits]
        with model.disable_adapter():
            return [*found, logits(model)]

    found, expected = outputs(exact(tiny())), outputs(exact(tiny()).dequantize())
    assert max(map(relative_error, found, expected)) < 1e-5
    assert relative_error(found[-1], logits(exact(tiny()))) < 1e-5 < relative_error(found[0], found[1])


@pytest.mark.parametrize("kind", [pytest.param("llama", marks=slow), "gpt2"])
@pytest.mark.parametrize(("use_dora", "safe_merge"), [(False, False), (False, True), (True, False)])
def test_merging_requantizes_and_reports_the_true_error(tiny, tmp_path, caplog, kind, use_dora, safe_merge):
    model, twin = (adapted(exact(tiny(kind), bits=8), lora(use_dora=use_dora)) for _ in range(2))
    expected = logits(model)
    twin.dequantize()
    lossless = twin.merge_and_unload()
    assert relative_error(logits(lossless), expected) < 1e-5 and "again" not in caplog.text

    merged = model.merge_and_unload(safe_merge=safe_merge)
    assert relative_error(logits(merged), expected) < 0.03
    names = [name for name, layer in merged.named_modules() if isinstance(layer, QuantLayer)]
    ours, wanted = (torch.cat([m.get_submodule(n).weight.flatten() for n in names]) for m in (merged, lossless))
    reported = re.search(rf"rounded {len(names)} quantized layers again: an added error of ([\d.]+)%", caplog.text)
    assert float(reported[1]) == pytest.approx(100 * relative_error(ours, wanted), abs=0.006)
    assert "merge_and_unload" in str(report(merged))
    for name, each in (("packed", merged), ("dense", lossless)):
        each.save_pretrained(tmp_path / name)
    assert torch.equal(logits(exact(tmp_path / "packed")), logits(merged))
    assert torch.equal(logits(load(tmp_path / "dense")), logits(lossless))


def test_merging_keeps_a_change_far_smaller_than_a_step(tiny, caplog):
    def weights(model):
        return torch.cat([layer.weight.flatten() for layer in model.modules() if isinstance(layer, nn.Linear)])

    before = weights(exact(tiny(), method="sinq"))
    model, twin = (adapted(exact(tiny(), method="sinq"), lora(lora_alpha=0.02)) for _ in range(2))
    twin.dequantize()
    asked, made = (weights(each.merge_and_unload()) - before for each in (twin, model))
    kept = (asked @ made / (asked @ asked)).item()
    assert asked.norm() < 0.02 * before.norm() and 0.85 < kept < 1.1  # a step is about a third of a weight
    assert int(re.search(r"(\d+)% of the change kept", caplog.text)[1]) == pytest.approx(100 * kept, abs=0.6)


@pytest.mark.filterwarnings("ignore:.*(tie|embedding)")
def test_a_head_that_was_trained_dense_survives_merging_and_saving(tiny, tmp_path):
    model = adapted(exact(tiny("gpt2"), embedding_bits=8), lora(modules_to_save=["lm_head"]))
    nn.init.normal_(model.base_model.model.lm_head.weight)
    merged = model.merge_and_unload()
    merged.save_pretrained(tmp_path)
    assert torch.equal(logits(exact(tmp_path)), logits(merged))


def test_an_initialisation_that_rewrites_the_base_reports_it(tiny, caplog):
    adapted(exact(tiny()), lora(init_lora_weights="olora"))
    assert "initialising this adapter rounded 14 quantized layers again" in caplog.text


@pytest.mark.parametrize("recipe", ["lora", "a prompt"])
def test_an_adapter_warns_on_any_base_but_its_own(tiny, tmp_path, caplog, recipe):
    config = RECIPES[recipe]()
    config.task_type = "CAUSAL_LM"
    model = adapted(quantize(tiny(), bits=3), config).eval()
    model.save_pretrained(tmp_path)
    auto = peft.AutoPeftModelForCausalLM
    for options in ({}, {"quantization_config": QuantConfig(bits=3)}):
        again = auto.from_pretrained(tmp_path, **options)
        assert torch.equal(logits(again), logits(model)) and "trained on a base" not in caplog.text
    peft.PeftModel.from_pretrained(load(tiny()), tmp_path)
    assert re.search(r"QuantConfig\(method='sinq', bits=3, .* this base is not quantized", caplog.text)
    peft.PeftModel.from_pretrained(quantize(tiny()), tmp_path)
    assert "this base is quantized otherwise" in caplog.text


def test_peft_by_itself_quotes_the_record(tiny, tmp_path):
    adapted(quantize(tiny())).save_pretrained(tmp_path)
    without_plugin = peft.PeftConfig.from_peft_type.__wrapped__
    with pytest.warns(UserWarning, match=BASE_KEY):
        without_plugin(peft.PeftConfig, **json.loads((tmp_path / "adapter_config.json").read_text()))


def test_an_adapter_for_a_saved_or_dense_base_has_no_record(tiny, tmp_path):
    quantize(tiny()).save_pretrained(tmp_path / "base")
    for base in (tmp_path / "base", tiny()):
        model = adapted(load(base), lora(task_type="CAUSAL_LM")).eval()
        model.save_pretrained(tmp_path / "adapter")
        assert BASE_KEY not in (tmp_path / "adapter" / "adapter_config.json").read_text()
        assert torch.equal(logits(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")), logits(model))


def test_an_adapter_for_a_calibrated_base_says_to_save_the_base(tiny, tmp_path, caplog):
    adapted(quantize(tiny(), calibration=IDS)).save_pretrained(tmp_path)
    assert "Save the base too" in caplog.text


def test_transformers_own_adapter_methods_work(tiny, tmp_path, caplog):
    model = exact(tiny())
    model.add_adapter(lora())
    model.save_pretrained(tmp_path)
    again = exact(tiny())
    again.load_adapter(str(tmp_path))
    assert torch.equal(logits(again), logits(model.eval())) and "trained on a base" not in caplog.text
    load(tiny()).load_adapter(str(tmp_path))
    assert "this base is not quantized" in caplog.text


def arguments(folder, kind=TrainingArguments, **options):
    defaults = {"max_steps": 4, "per_device_train_batch_size": 4, "learning_rate": 0.01, "bf16": False}
    return kind(folder, **{**defaults, **options}, use_cpu=True, report_to=[], disable_tqdm=True, save_steps=2)


def test_trainer_matches_the_dense_twin_and_resumes_exactly(tiny, tmp_path):
    def train(base, name, **options):
        model = adapted(base, lora(task_type="CAUSAL_LM", modules_to_save=["lm_head"]))
        Trainer(model, arguments(tmp_path / name, optim="sgd"), train_dataset=ROWS).train(**options)
        return learned(model)

    found = train(exact(tiny()), "first")
    assert_close(found, train(exact(tiny()).dequantize(), "twin"), 1e-6)
    assert_close(found, train(exact(tiny()), "resumed", resume_from_checkpoint=tmp_path / "first/checkpoint-2"), 1e-9)
    assert not any("qweight" in path.read_bytes().decode("latin1") for path in tmp_path.glob("first/*/*.safetensors"))


@pytest.mark.parametrize("embedding_bits", [pytest.param(None, marks=slow), 8])
def test_sft_trainer_matches_the_dense_twin(tiny, tmp_path, embedding_bits):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = models.WordLevel({str(i): i for i in range(123)}, unk_token="3")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), pad_token="0", bos_token="1", eos_token="2")

    def losses(base):
        torch.manual_seed(3)
        trainer = trl.SFTTrainer(
            base,
            arguments(str(tmp_path), trl.SFTConfig, max_steps=8, logging_steps=1, save_strategy="no"),
            train_dataset=datasets.Dataset.from_list([{"input_ids": row["input_ids"]} for row in ROWS[:4]]),
            processing_class=tokenizer,
            peft_config=lora(task_type="CAUSAL_LM"),
        )
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    found = losses(exact(tiny(), embedding_bits=embedding_bits))
    assert found == pytest.approx(losses(exact(tiny(), embedding_bits=embedding_bits).dequantize()), abs=1e-3)
    assert found[-1] < found[0] - 0.2


def test_training_with_no_adapter_is_refused_or_warned_of(tiny, tmp_path, caplog):
    model = quantize(tiny())
    with pytest.raises(ValueError, match="attach trainable adapters"):
        Trainer(model, arguments(tmp_path), train_dataset=ROWS)
    with pytest.raises(RuntimeError, match="Add a PEFT adapter"):
        model.model.layers[0].mlp.up_proj.weight.requires_grad = True
    gradients(model)
    assert "trained with no adapter" in caplog.text
