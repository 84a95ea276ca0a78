"""MiMo-V2.5's published layout. tests/families runs it on real workers with several ranks."""

import json
from collections import Counter

import pytest
import torch

from pdmesh.config.settings import DecodeSettings
from pdmesh.engine import build
from pdmesh.errors import StartupError
from pdmesh.layers.parallel import Parallel
from pdmesh.models.loader import load_model
from tests.support import mimo_v2_5, tiny
from tests.support.loaded import Loaded, edit_config, fetch

TOKENS = tiny.prompt_of(60)
ENDS = [1, 40, 59, 60]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return mimo_v2_5.save(tmp_path_factory.mktemp("mimo_v2_5"))


def largest_error(published, unfused):
    expected = tiny.Reference(unfused).logits(TOKENS)[[end - 1 for end in ENDS]]
    return (Loaded(published).logits([TOKENS], ENDS) - expected).abs().max()


def test_a_fused_checkpoint_matches_transformers_on_the_same_weights_unfused(folders):
    assert largest_error(*folders) < 1e-3


def test_a_plain_three_way_split_of_the_fused_matrix_gives_other_logits(tmp_path):
    assert largest_error(*mimo_v2_5.save(tmp_path, mimo_v2_5.split_three_ways)) > 1


@pytest.mark.parametrize("num_ranks", [2, 4, 8])
def test_each_rank_takes_its_own_heads_out_of_the_chunks(folders, num_ranks):
    kernels, attention = build.choose_kernels(DecodeSettings(), 0, Counter())
    x = torch.randn(3, tiny.SHAPE["hidden_size"])

    def projections(folder, rank):
        parallel = Parallel(rank, num_ranks)
        model = load_model(*fetch(folder), kernels, attention, parallel, 8)
        layers = model._layers + [each._layer for each in model.mtp_head.layers]
        return [layer._mixer._qkv_proj(x) for layer in layers]

    for rank in (0, 1, num_ranks - 1):
        fused, unfused = (projections(folder, rank) for folder in folders)
        assert len(fused) == 6
        torch.testing.assert_close(fused, unfused, atol=1e-4, rtol=0)


@pytest.mark.parametrize("key", ["rope_parameters", "rope_scaling"])
def test_window_layers_keep_their_theta_beside_a_rope_object_for_all_layers(folders, key):
    saved = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.334}
    overrides = {"rope_scaling": None, "rope_theta": 1e7, "swa_rope_theta": 1e4} | {key: saved}
    _, spec = fetch(folders[0], json_model_override_args=json.dumps(overrides))
    thetas = {bool(each.mixer.window): each.mixer.rope.rope_theta for each in spec.all_layers}
    assert thetas == {False: 1e7, True: 1e4}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"attention_projection_layout": "interleaved"}, "attention_projection_layout is 'inter"),
        ({"swa_num_key_value_heads": 1}, "1 KV heads can't be fused in 2 equal chunks"),
        ({"quantization_config": {"quant_method": "fp8", "store_dtype": "mxfp4"}}, "'mxfp4'"),
    ],
)
def test_a_layout_that_would_be_misread_is_refused(folders, tmp_path, change, message):
    with pytest.raises(StartupError, match=message):
        fetch(edit_config(folders[0], tmp_path, lambda config: config.update(change)))
