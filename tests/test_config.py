import copy
import json

import pytest

from hf_quant_plugin import QuantConfig
from hf_quant_plugin.config import matches, scheme_for


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 0}, "bits is 0"),
        ({"bits": 9}, "bits is 9"),
        ({"bits": 4.0}, "bits is 4.0"),
        ({"bits": True}, "bits is True"),
        ({"bits": "4"}, "bits is '4'"),
        ({"group_size": 0}, "group_size is 0"),
        ({"group_size": -2}, "group_size is -2"),
        ({"embedding_bits": 16}, "embedding_bits is 16"),
        ({"symmetric": "false"}, "symmetric is 'false'"),
        ({"int8_activations": 1}, "int8_activations is 1"),
        ({"method": "snq"}, "method is 'snq'.*Did you mean 'sinq'"),
        ({"groupsize": 32}, "no option 'groupsize'. Did you mean 'group_size'"),
        ({"skip": [3]}, "skip holds 3"),
        ({"skip": ["x"] * 10_001}, "limit is 10,000"),
        ({"overrides": {"q_proj": 8}}, "overrides is"),
        ({"overrides": {"q_proj": {"bit": 8}}}, r"overrides\['q_proj'\] has no option 'bit'"),
        ({"overrides": {"q_proj": {"bits": 12}}}, r"overrides\['q_proj'\]\['bits'\] is 12"),
        ({"format_version": 3, "new_option": 1}, "format_version is 3.*Upgrade"),
        ({"quant_method": "gptq"}, "quant_method is 'gptq'"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        QuantConfig(**options)


def test_the_first_override_wins_after_a_json_round_trip():
    config = QuantConfig(overrides={"q_proj": {"bits": 8}, "*": {"bits": 2, "symmetric": True}})
    again = QuantConfig.from_dict(json.loads(config.to_json_string()))
    assert again == config == copy.deepcopy(config) != QuantConfig()
    assert [scheme_for(again, [name], False).bits for name in ("a.q_proj", "a.k_proj")] == [8, 2]


def test_one_name_is_not_read_as_its_letters():
    assert QuantConfig(skip="down_proj").skip == ("down_proj",)


def test_run_time_options_are_not_saved():
    assert QuantConfig(int8_activations=False).to_dict() == QuantConfig().to_dict()


def test_patterns_match_whole_parts_of_a_name():
    name = "model.layers.10.mlp.down_proj"
    assert all(matches(name, p) for p in (name, "down_proj", "mlp", "layers.10", "*.mlp.*", "*_proj", "layers.1?"))
    assert not any(matches(name, p) for p in ("down", "layers.1", "proj", "*.self_attn.*"))
