"""A one-head decoder with the habits of model code that was published in 2023. Each is marked."""

import torch
from safetensors.torch import load_file
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.models.bloom.modeling_bloom import _expand_mask  # noqa: F401  # habit: private names of other models
from transformers.utils.import_utils import is_torch_fx_available  # habit: names that are gone

from .configuration_relic import RelicConfig
from .relic_rotary import Rotary

TRACEABLE = is_torch_fx_available()


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        width = config.hidden_size
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.rotary = Rotary(config)  # habit: a buffer that is not saved
        self.sharpness = torch.linspace(0.1, 0.2, config.max_seq_len)[:, None]  # habit: a plain tensor

    def forward(self, x, mask, past=None, head_mask=None):
        start = 0 if past is None else past[0].shape[1]
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        q, k = self.rotary(q, start) * self.sharpness[start : start + x.shape[1]], self.rotary(k, start)
        if past is not None:
            k, v = torch.cat([past[0], k], 1), torch.cat([past[1], v], 1)
        return x + self.out((q @ k.mT + mask).softmax(-1) @ v), (k, v)


class RelicForCausalLM(PreTrainedModel):
    config_class = RelicConfig
    base_model_prefix = "relic"  # habit: it names no attribute, and there is no get_input_embeddings
    _tied_weights_keys = ["head.weight"]  # noqa: RUF012  # habit: a list

    def __init__(self, config):  # habit: no post_init
        super().__init__(config)
        self.longest = config.max_length  # habit: generation settings on the config
        self.words = nn.Embedding(config.vocab_size, config.hidden_size)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.num_hidden_layers))
        self.head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    def _init_weights(self, module):
        pass

    def get_output_embeddings(self):
        return self.head

    def forward(self, input_ids, attention_mask=None, past_key_values=None, use_cache=None, return_dict=None):
        assert attention_mask is not None or past_key_values is None  # habit: it counts on a mask of ones
        total = input_ids.shape[1] + (0 if past_key_values is None else past_key_values[0][0].shape[1])
        assert total <= self.config.max_seq_len  # habit: a name of its own for the context
        x, presents = self.words(input_ids), ()
        mask = torch.full((total, total), -torch.inf).triu(1)[-x.shape[1] :]
        head_masks = self.get_head_mask(None, len(self.blocks))  # habit: methods that are gone
        for index, block in enumerate(self.blocks):
            x, present = block(x, mask, past_key_values and past_key_values[index], head_masks[index])
            presents += (present,)
        return CausalLMOutputWithPast(logits=self.head(x), past_key_values=presents if use_cache else None)

    def prepare_inputs_for_generation(self, input_ids, past_key_values=None, attention_mask=None, **kwargs):
        input_ids = input_ids if past_key_values is None else input_ids[:, -1:]
        passed = {"attention_mask": attention_mask, "use_cache": kwargs.get("use_cache")}
        return {"input_ids": input_ids, "past_key_values": past_key_values, **passed}

    def _update_model_kwargs_for_generation(
        self, outputs, model_kwargs, is_encoder_decoder=False
    ):  # habit: an old hook
        mask = model_kwargs["attention_mask"]
        model_kwargs["attention_mask"] = torch.cat([mask, mask[:, -1:]], 1)
        model_kwargs["past_key_values"] = self._extract_past_from_model_output(outputs)
        return model_kwargs


class ReadsTheSettings(RelicForCausalLM):
    @classmethod
    def from_pretrained(cls, name, *args, config=None, **kwargs):
        if hasattr(config, "quantization_config") and config.quantization_config["load_in_4bit"]:
            raise NotImplementedError
        return super().from_pretrained(name, *args, config=config, **kwargs)


class LoadsItself(RelicForCausalLM):
    @classmethod
    def from_pretrained(cls, name, config=None, **kwargs):
        model = cls(config)
        model.load_state_dict(load_file(f"{name}/model.safetensors"), strict=False)
        model.head.weight = model.words.weight
        return model


class LeavesATensorEmpty(RelicForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.gain = nn.Parameter(torch.empty(config.hidden_size))
