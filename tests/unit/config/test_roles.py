"""What a worker's settings become when it takes the other role."""

import pytest

from pdmesh.config.roles import role_settings_of, with_role
from pdmesh.config.settings import DecodeSettings, PrefillSettings


def test_a_worker_keeps_what_it_loaded_with_and_takes_the_rest_from_its_new_peers():
    prefill = PrefillSettings(page_size=64, hold_timeout_s=5, cluster_token="secret")
    peer = DecodeSettings(
        page_size=8, hold_first_token=True, speculative_algorithm="ngram", cluster_token="secret"
    )
    assert "secret" not in role_settings_of(peer)
    assert with_role(prefill, "decode", role_settings_of(peer)) == DecodeSettings(
        page_size=64, hold_first_token=True, speculative_algorithm="ngram", cluster_token="secret"
    )


def test_a_peer_sets_nothing_but_the_known_settings_of_its_role():
    settings = with_role(DecodeSettings(), "prefill", '{"model": "other", "from_the_future": 1}')
    assert settings == PrefillSettings()


@pytest.mark.parametrize(
    ("settings", "given", "cause"),
    [
        (DecodeSettings(transport="fake"), "", "transport is 'fake'"),
        (DecodeSettings(), '{"hold_timeout_s": -1}', "hold_timeout_s is -1"),
        (DecodeSettings(), "[]", "expected a JSON object"),
    ],
)
def test_settings_that_cannot_hold_in_the_new_role_are_refused(settings, given, cause):
    with pytest.raises(ValueError, match=cause):
        with_role(settings, "prefill", given)
