"""A recurrent model with the habits of remote code from the time of transformers 4.33.

It declares `time_decay` in one shape and rebinds it to another, initialises through `.data`, rescales
weights on its first pass without saving that it did, lists its tied weights, passes a state of its own,
and does not inherit from GenerationMixin.
"""

from dataclasses import dataclass

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from .configuration_decay import DecayConfig


@dataclass
class DecayOutput(ModelOutput):
    logits: torch.Tensor = None
    state: list = None


class DecayBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.time_decay = nn.Parameter(torch.empty(1, 1, width))
        self.time_decay_mix = nn.Parameter(torch.eye(width))  # named like it, but not to be kept in fp32
        self.register_buffer("half_width", torch.tensor(width / 2), persistent=False)
        self.norm = nn.LayerNorm(width)
        self.value = nn.Linear(width, width, bias=False)
        self.gate = nn.Linear(width, width, bias=False)
        self.output = nn.Linear(width, width, bias=False)

    def forward(self, hidden, memory):
        x = self.norm(hidden)
        keep, mixed = self.time_decay.flatten().float().sigmoid(), []
        for value in self.value(x @ self.time_decay_mix).unbind(1):
            memory = keep * memory + value
            mixed.append(memory)
        gate = (x @ self.gate.weight.T).sigmoid() * self.gate.weight.abs().mean() * self.half_width / 4
        return hidden + self.output((torch.stack(mixed, 1) * gate).to(self.output.weight.dtype)), memory


class DecayForCausalLM(PreTrainedModel):
    config_class = DecayConfig
    _tied_weights_keys = ["head.weight"]  # noqa: RUF012
    _keep_in_fp32_modules = ["time_decay"]  # noqa: RUF012

    def __init__(self, config):
        super().__init__(config)
        self.embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        self.blocks = nn.ModuleList(DecayBlock(config.hidden_size) for _ in range(config.num_hidden_layers))
        self.norm = nn.LayerNorm(config.hidden_size)
        self.head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.rescaled = False
        self.post_init()

    def _init_weights(self, module):
        if isinstance(module, DecayBlock):
            module.time_decay.data = torch.randn_like(module.time_decay).view(self.config.heads, -1)
            module.half_width.fill_(self.config.hidden_size / 2)
            module.output.weight.data.normal_(std=0.2)
            module.norm.weight.data.uniform_(0.5, 1.5)

    def get_input_embeddings(self):
        return self.embeddings

    def get_output_embeddings(self):
        return self.head

    def prepare_inputs_for_generation(self, input_ids, state=None, **kwargs):
        return {"input_ids": input_ids if state is None else input_ids[:, -1:], "state": state}

    def forward(self, input_ids, state=None, attention_mask=None, return_dict=None):
        if self.rescaled == self.training:
            with torch.no_grad():
                for depth, block in enumerate(self.blocks):
                    if self.training:
                        block.output.weight.mul_(2**depth)
                    elif depth % 2:
                        block.output.weight.div_(2**depth)
                    else:
                        block.output.weight.data = block.output.weight.data / 2**depth
            self.rescaled = not self.training
        hidden, new_state = self.embeddings(input_ids), []
        for block, memory in zip(self.blocks, state or [0.0] * len(self.blocks), strict=True):
            hidden, memory = block(hidden, memory)
            hidden = hidden / 2 if self.rescaled else hidden
            new_state.append(memory)
        return DecayOutput(logits=self.head(self.norm(hidden)), state=new_state)
