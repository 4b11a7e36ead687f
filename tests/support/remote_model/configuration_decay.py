from transformers import PretrainedConfig


class DecayConfig(PretrainedConfig):
    model_type = "decay"

    def __init__(
        self, vocab_size=123, hidden_size=64, heads=4, num_hidden_layers=3, tie_word_embeddings=False, **kwargs
    ):
        self.vocab_size, self.hidden_size = vocab_size, hidden_size
        self.heads, self.num_hidden_layers = heads, num_hidden_layers
        super().__init__(tie_word_embeddings=tie_word_embeddings, **kwargs)
