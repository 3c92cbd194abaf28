import pytest

from dualjax import sim
from experiments.studies import pair_peers


@pytest.mark.filterwarnings("ignore::dualjax.DualjaxWarning")
@pytest.mark.parametrize("n_slots", [1, 2])
def test_an_environment_values_a_peer_by_its_scores(n_slots):
    shop = sim.Shop(n_items=100, n_slots=n_slots)
    log = shop.simulate("uniform", 100)
    by_retrieval = pair_peers._peer(log, lambda sides: sides.pair.values[:, 0], "")
    found = shop.ab_test({"peer": by_retrieval, "top": "top"}, 2500)
    assert found["peer"] == pytest.approx(found["top"], rel=1e-2)
