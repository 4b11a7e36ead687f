import pytest
import torch

from hf_quant_plugin.fusion.calls import Call, NotFusable, classify_call


def forward(self, x, attention_mask=None, strength=1, centre=True, **kwargs):
    pass


def test_one_token_and_several_are_different_kinds_of_call_under_any_name():
    one, three, four = (classify_call((), {"x": torch.zeros(1, tokens, 8)}) for tokens in (1, 3, 4))
    assert one != three == four


@pytest.mark.parametrize("extra", [{"strength": None}, {"centre": True}, {"other": False}, {"other": None}], ids=str)
def test_an_unknown_argument_with_no_value_is_let_through(extra):
    assert Call.bind(forward, (torch.zeros(1, 1, 8),), extra).roles == {"x": "hidden"}


@pytest.mark.parametrize("extra", [{"strength": 1}, {"centre": False}, {"other": True}, {"other": 0}], ids=str)
def test_an_unknown_argument_with_a_value_is_refused(extra):
    """A number counts even at its default, as the next call of the same kind may pass another."""
    with pytest.raises(NotFusable, match=next(iter(extra))):
        Call.bind(forward, (torch.zeros(1, 1, 8),), extra)
