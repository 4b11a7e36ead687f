"""The tests' tiny Llama, as remote code would have written it for three releases of transformers."""

import math

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, DynamicCache
from transformers.modeling_outputs import CausalLMOutputWithPast

from .configuration_era import EraConfig

WIDTH, INNER, HEADS, KEY_HEADS, HEAD = 96, 100, 4, 2, 24


def angles(positions):
    half = positions[..., None].float() / 10000 ** (torch.arange(0, HEAD, 2) / HEAD)
    return torch.cat([half, half], -1).cos(), torch.cat([half, half], -1).sin()


def turn(x, cos, sin):
    return x * cos[:, None] + torch.cat([-x[..., HEAD // 2 :], x[..., : HEAD // 2]], -1) * sin[:, None]


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        return self.weight * x / torch.sqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


class Mlp(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.quirk = config.quirk
        self.gate_proj, self.up_proj = (nn.Linear(WIDTH, INNER, bias=False) for _ in range(2))
        self.down_proj = nn.Linear(INNER, WIDTH, bias=False)

    def forward(self, x):
        inner = nn.functional.silu(self.gate_proj(x)) * self.up_proj(x)
        if self.quirk == "fp16 only" and x.dtype == torch.float16:
            inner = inner * 0.5
        return self.down_proj(inner)


class Table(nn.Module):
    def forward(self, x, seq_len=None):
        return tuple(each[None, None].to(x.dtype) for each in angles(torch.arange(seq_len)))


class Rotary(nn.Module):
    def forward(self, x, position_ids):
        return tuple(each.to(x.dtype) for each in angles(position_ids))


class Attention(nn.Module):
    def __init__(self, config, layer_idx):
        super().__init__()
        self.quirk, self.layer_idx = config.quirk, layer_idx
        self.q_proj, self.o_proj = (nn.Linear(WIDTH, WIDTH) for _ in range(2))
        self.k_proj, self.v_proj = (nn.Linear(WIDTH, KEY_HEADS * HEAD) for _ in range(2))
        if config.era != "4.48":
            self.rotary_emb = Rotary() if config.era == "4.38 static" else Table()

    def split(self, x):
        layers = (self.q_proj, self.k_proj, self.v_proj)
        return [layer(x).view(*x.shape[:2], -1, HEAD).transpose(1, 2) for layer in layers]

    def mix(self, q, k, v, mask):
        if self.quirk == "clamp":
            q = q.clamp(-1e4, 1e4)
        if self.quirk == "window" or (self.quirk == "window in one layer" and self.layer_idx == 1):
            k, v, mask = k[:, :, -5000:], v[:, :, -5000:], mask[..., -5000:]
        if self.quirk == "switch" and k.shape[2] > 5000:
            q = q * 1.5
        k, v = (each.repeat_interleave(HEADS // KEY_HEADS, 1) for each in (k, v))
        weights = torch.softmax(q @ k.transpose(2, 3) / math.sqrt(HEAD) + mask, -1)
        return self.o_proj((weights @ v).transpose(1, 2).flatten(2)), weights


class Attention434(Attention):
    def forward(
        self,
        hidden_states,
        attention_mask=None,
        position_ids=None,
        past_key_value=None,
        output_attentions=False,
        use_cache=False,
        padding_mask=None,
    ):
        q, k, v = self.split(hidden_states)
        length = k.shape[-2] + (0 if past_key_value is None else past_key_value[0].shape[-2])
        cos, sin = (each[0, 0][position_ids] for each in self.rotary_emb(v, seq_len=length))
        q, k = turn(q, cos, sin), turn(k, cos, sin)
        if past_key_value is not None:
            k, v = torch.cat([past_key_value[0], k], 2), torch.cat([past_key_value[1], v], 2)
        output, weights = self.mix(q, k, v, attention_mask)
        return output, weights if output_attentions else None, (k, v) if use_cache else None


class Attention438(Attention):
    def forward(
        self,
        hidden_states,
        attention_mask=None,
        position_ids=None,
        past_key_value=None,
        output_attentions=False,
        use_cache=False,
        cache_position=None,
        **kwargs,
    ):
        q, k, v = self.split(hidden_states)
        if cache_position is None:
            past = 0 if past_key_value is None else past_key_value.get_usable_length(k.shape[-2], self.layer_idx)
            tables = self.rotary_emb(v, seq_len=past + k.shape[-2])
            cos, sin = (each[0, 0][position_ids] for each in tables)
        else:
            cos, sin = tables = self.rotary_emb(v, position_ids)
        q, k = turn(q, cos, sin), turn(k, cos, sin)
        if past_key_value is not None:
            k, v = past_key_value.update(k, v, self.layer_idx, {"cos": tables[0], "sin": tables[1]})
        if cache_position is not None:
            attention_mask = attention_mask[:, :, cache_position, : k.shape[-2]]
        output, weights = self.mix(q, k, v, attention_mask)
        return output, weights if output_attentions else None, past_key_value


class Attention448(Attention):
    def forward(
        self, hidden_states, position_embeddings, attention_mask, past_key_value=None, cache_position=None, **kwargs
    ):
        q, k, v = self.split(hidden_states)
        cos, sin = position_embeddings
        q, k = turn(q, cos, sin), turn(k, cos, sin)
        if self.quirk == "positions":
            q = q * (1 + 1e-9 * cache_position[:, None])
        if kwargs.get("sharpness") is not None:
            q = q * kwargs["sharpness"]
        if past_key_value is not None:
            extras = {"sin": sin, "cos": cos, "cache_position": cache_position}
            k, v = past_key_value.update(k, v, self.layer_idx, extras)
        return self.mix(q, k, v, attention_mask[..., : k.shape[-2]])


class Block(nn.Module):
    def __init__(self, config, layer_idx):
        super().__init__()
        self.self_attn = {"4.34": Attention434, "4.48": Attention448}.get(config.era, Attention438)(config, layer_idx)
        self.mlp, self.input_layernorm, self.post_attention_layernorm = Mlp(config), Norm(), Norm()

    def forward(self, hidden_states, attention_mask=None, position_ids=None, output_attentions=False, **kwargs):
        mixed, weights, *present = self.self_attn(
            hidden_states=self.input_layernorm(hidden_states),
            attention_mask=attention_mask,
            position_ids=position_ids,
            output_attentions=output_attentions,
            **kwargs,
        )
        hidden_states = hidden_states + mixed
        hidden_states += self.mlp(self.post_attention_layernorm(hidden_states))
        return hidden_states, *([weights] if output_attentions else []), *(present if kwargs["use_cache"] else [])


class Stack(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.embed_tokens, self.norm = nn.Embedding(config.vocab_size, WIDTH), Norm()
        self.layers = nn.ModuleList(Block(config, i) for i in range(config.num_hidden_layers))


class EraModel(PreTrainedModel):
    config_class = EraConfig

    def __init__(self, config):
        super().__init__(config)
        self.model, self.lm_head = Stack(config), nn.Linear(WIDTH, config.vocab_size, bias=False)
        self.post_init()

    def _init_weights(self, module):
        pass

    def begin(self, input_ids, attention_mask, position_ids, past, rows=None):
        x, total = self.model.embed_tokens(input_ids), past + input_ids.shape[1]
        position_ids = torch.arange(past, total)[None] if position_ids is None else position_ids
        rows, keys = (torch.arange(past, total), total) if rows is None else (torch.arange(rows), rows)
        hidden = (torch.arange(keys) > rows[:, None]).repeat(len(x), 1, 1, 1)
        if attention_mask is not None:
            hidden[..., :total] |= attention_mask[:, None, None] == 0
        mask = torch.zeros(hidden.shape, dtype=x.dtype).masked_fill(hidden, torch.finfo(x.dtype).min)
        return x, mask, position_ids

    def end(self, x, past_key_values):
        return CausalLMOutputWithPast(logits=self.lm_head(self.model.norm(x)), past_key_values=past_key_values)

    @staticmethod
    def inputs(input_ids, past_key_values, attention_mask, kwargs):
        position_ids = kwargs.get("position_ids")
        if attention_mask is not None and position_ids is None:
            position_ids = (attention_mask.cumsum(-1) - 1).clamp(min=0)[:, -input_ids.shape[1] :]
        passed = {"past_key_values": past_key_values, "attention_mask": attention_mask, "position_ids": position_ids}
        return {"input_ids": input_ids, "use_cache": kwargs.get("use_cache"), **passed}

    @staticmethod
    def _reorder_cache(past_key_values, beam_idx):
        return tuple(tuple(each.index_select(0, beam_idx) for each in layer) for layer in past_key_values)


class Model434(EraModel):
    def forward(
        self, input_ids, attention_mask=None, position_ids=None, past_key_values=None, use_cache=True, return_dict=True
    ):
        past = 0 if past_key_values is None else past_key_values[0][0].shape[2]
        x, mask, position_ids = self.begin(input_ids, attention_mask, position_ids, past)
        presents = ()
        for i, layer in enumerate(self.model.layers):
            own = None if past_key_values is None else past_key_values[i]
            x, *present = layer(
                x, mask, position_ids, past_key_value=own, use_cache=use_cache, padding_mask=attention_mask
            )
            presents += tuple(present)
        return self.end(x, presents or None)

    def prepare_inputs_for_generation(self, input_ids, past_key_values=None, attention_mask=None, **kwargs):
        return self.inputs(input_ids[:, -1:] if past_key_values else input_ids, past_key_values, attention_mask, kwargs)


class Model438(EraModel):
    def forward(
        self, input_ids, attention_mask=None, position_ids=None, past_key_values=None, use_cache=True, return_dict=True
    ):
        cache = DynamicCache.from_legacy_cache(past_key_values) if use_cache else None
        past = cache.get_usable_length(input_ids.shape[1]) if use_cache else 0
        is_static = self.config.era == "4.38 static"  # its mask has a row for every position there can be
        x, mask, position_ids = self.begin(input_ids, attention_mask, position_ids, past, 32 if is_static else None)
        extra = {"cache_position": torch.arange(past, past + x.shape[1])} if is_static else {}
        for layer in self.model.layers:
            x, *present = layer(x, mask, position_ids, past_key_value=cache, use_cache=use_cache, **extra)
        return self.end(x, present[0].to_legacy_cache() if use_cache else None)

    def prepare_inputs_for_generation(self, input_ids, past_key_values=None, attention_mask=None, **kwargs):
        if isinstance(past_key_values, Cache):
            input_ids, room = input_ids[:, past_key_values.seen_tokens :], past_key_values.get_max_length()
            if room is not None and attention_mask is not None and attention_mask.shape[1] > room:
                attention_mask = attention_mask[:, -room:]
        elif past_key_values is not None:
            input_ids = input_ids[:, past_key_values[0][0].shape[2] :]
        return self.inputs(input_ids, past_key_values, attention_mask, kwargs)


class Model448(EraModel):
    def forward(
        self,
        input_ids,
        attention_mask=None,
        position_ids=None,
        past_key_values=None,
        use_cache=True,
        return_dict=True,
        sharpness=None,
    ):
        cache = DynamicCache() if use_cache and past_key_values is None else past_key_values
        past = 0 if cache is None else cache.get_seq_length()
        x, mask, position_ids = self.begin(input_ids, attention_mask, position_ids, past)
        shared = {
            "position_embeddings": tuple(each.to(x.dtype) for each in angles(position_ids)),
            "cache_position": torch.arange(past, past + x.shape[1]),
        }
        for layer in self.model.layers:
            (x,) = layer(
                x, mask, position_ids, past_key_value=cache, use_cache=use_cache, sharpness=sharpness, **shared
            )
        return self.end(x, cache)

    def prepare_inputs_for_generation(
        self, input_ids, past_key_values=None, attention_mask=None, cache_position=None, sharpness=None, **kwargs
    ):
        input_ids = input_ids if past_key_values is None else input_ids[:, cache_position]
        return {**self.inputs(input_ids, past_key_values, attention_mask, kwargs), "sharpness": sharpness}
