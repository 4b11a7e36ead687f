from transformers import PretrainedConfig


class EraConfig(PretrainedConfig):
    """`era` picks the calling convention, and `quirk` a habit that a short probe would not show."""

    model_type = "era"

    def __init__(self, era="4.48", quirk=None, tie_word_embeddings=False, **kwargs):
        self.era, self.quirk = era, quirk
        self.vocab_size, self.hidden_size, self.num_hidden_layers = 123, 96, 2
        super().__init__(tie_word_embeddings=tie_word_embeddings, **kwargs)
