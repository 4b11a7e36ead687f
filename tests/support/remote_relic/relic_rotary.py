import torch
from torch import nn


class Rotary(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.stretch = 1.0
        if config.rope_scaling is not None:
            assert config.rope_scaling["type"] == "linear" and len(config.rope_scaling) == 2
            self.stretch = config.rope_scaling["factor"]
        exponents = torch.arange(0, config.hidden_size, 2) / config.hidden_size
        self.register_buffer("inv_freq", config.rope_theta**-exponents, persistent=False)

    def forward(self, x, start):
        angles = torch.outer(torch.arange(start, start + x.shape[1]) / self.stretch, self.inv_freq)
        first, second = x.chunk(2, -1)
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
