from transformers import PretrainedConfig


class RelicConfig(PretrainedConfig):
    """It says nothing of tying, which used to mean that the head is tied."""

    model_type = "relic"

    def __init__(self, rope_theta=10000.0, rope_scaling=None, max_seq_len=48, part_config=None, **kwargs):
        self.part_config = PretrainedConfig(**part_config or {})
        self.vocab_size, self.hidden_size, self.num_hidden_layers = 123, 64, 2
        self.rope_theta, self.rope_scaling, self.max_seq_len = rope_theta, rope_scaling, max_seq_len
        super().__init__(**kwargs)
