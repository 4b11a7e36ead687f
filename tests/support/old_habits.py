"""Small causal models with the structural habits of old remote code."""

import torch
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

WIDTH, VOCABULARY = 32, 123


class HabitConfig(PretrainedConfig):
    model_type = "old_habits"

    def __init__(self, blocks=2, habit=None, vocab_size=VOCABULARY, **options):
        self.blocks, self.habit, self.vocab_size = blocks, habit, vocab_size
        super().__init__(**{"tie_word_embeddings": False, **options})


class Angles(nn.Module):
    """A table that is rebuilt, in the input's dtype, whenever a longer input comes."""

    def __init__(self):
        super().__init__()
        self.length = 0
        self.register_buffer("table", torch.zeros(0, WIDTH), persistent=False)

    def forward(self, x):
        if x.shape[1] > self.length:
            self.length = x.shape[1]
            # As with dynamic rotary scaling, the values depend on the longest input so far.
            angles = torch.outer(torch.arange(self.length), torch.linspace(1, 9, WIDTH)) / self.length
            self.register_buffer("table", angles.cos().to(x), persistent=False)
        return x * self.table[: x.shape[1]]


class Block(nn.Module):
    def __init__(self, habit):
        super().__init__()
        self.habit, self.memory, self.masks = habit, None, {}
        self.norm, self.angles = nn.LayerNorm(WIDTH), Angles() if habit == "tables" else nn.Identity()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, hidden):
        x, length = self.angles(self.norm(hidden)), hidden.shape[1]
        if self.habit == "tables":
            x = self.masks.setdefault(length, torch.ones(length, length).tril().to(x) / length) @ x + x
        if self.habit == "state":
            x, self.memory = x + (0 if self.memory is None else self.memory), x.mean((0, 1))
        if self.habit == "nan past 40 tokens":
            x = x * (41 - torch.arange(length).to(x)).sqrt()[:, None]
        return hidden + self.down(self.up(x).tanh())


class Embedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.positions, self.tokens = nn.Embedding(256, WIDTH), nn.Embedding(VOCABULARY + 5, WIDTH)

    def forward(self, input_ids):
        return self.tokens(input_ids) + self.positions(torch.arange(input_ids.shape[1]))


class Head(nn.Module):
    def __init__(self, habit):
        super().__init__()
        self.habit, self.mix, self.scores = habit, nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, VOCABULARY + 5)

    def forward(self, hidden):
        logits = self.scores(self.mix(hidden))
        if self.habit == "bans a token":
            logits = logits.index_fill(-1, torch.tensor([0]), -torch.inf)
        return logits * torch.nan if self.habit == "nan head" else logits


class _Base(PreTrainedModel):
    config_class = HabitConfig
    base_model_prefix = "names_no_attribute"

    def _init_weights(self, module):
        pass


class SequentialModel(_Base):
    """One `Sequential` holds the embedding, the blocks and the head, and there are no getters."""

    def __init__(self, config):
        super().__init__(config)
        blocks = (Block(config.habit) for _ in range(config.blocks))
        self.layers = nn.Sequential(Embedding(), *blocks, Head(config.habit))
        self.post_init()

    def forward(self, input_ids):
        return CausalLMOutput(logits=self.layers(input_ids))


class Body(_Base):
    def __init__(self, config):
        super().__init__(config)
        self.embed, self.blocks = Embedding(), nn.ModuleList(Block(config.habit) for _ in range(config.blocks))
        self.post_init()

    def forward(self, input_ids):
        hidden = self.embed(input_ids)
        for block in self.blocks:
            hidden = block(hidden)
        return hidden


class WrongPrefixModel(_Base):
    def __init__(self, config):
        super().__init__(config)
        self.body, self.head = Body(config), Head(config.habit)
        self.post_init()

    def forward(self, input_ids):
        return CausalLMOutput(logits=self.head(self.body(input_ids)))
