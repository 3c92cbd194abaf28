"""Whatever is printed as a 95% interval holds the truth, and no variant of DR is worse than DR."""

import numpy as np
import pytest

import dualjax
from dualjax import Log, evaluate, sim
from experiments.studies import coverage

pytestmark = pytest.mark.filterwarnings("ignore::dualjax.DualjaxWarning")
VARIANTS = ("clipped_dr", "switch_dr", "shrinkage_dr", "subgaussian_dr")


def shop(seed, n, logger, rate):
    random = np.random.default_rng(seed)
    action = random.choice(len(logger), n, p=logger)
    click, whole = random.random(n) < np.take(rate, action), np.tile(logger, (n, 1))
    return Log.from_arrays(np.zeros((n, 0)), action, click, np.take(logger, action), logging=whole)


def holds(estimate, truth):
    return estimate.low <= truth <= estimate.high


@pytest.mark.slow
def test_small_uniform_logs_whose_reward_model_is_biased():
    """With 20 clicks an item, the model shrinks the best item's rate well towards the others'."""
    rate = np.where(np.arange(10) == 9, 0.018, 0.011)
    logs = (shop(seed, 16_000, np.full(10, 0.1), rate) for seed in range(24))
    found = coverage.tally(logs, np.eye(10)[9], rate[9], groups=np.arange(10) // 5)
    names = [name.removesuffix("_error") for name in found if name.endswith("_error")]
    assert {"dm", "clipped_ips", "cab", "mips", *VARIANTS} <= set(names)
    assert min(found[name] for name in names) >= 20 / 24  # as 95% gives 99 times in 100
    assert max(found[f"{name}_error"] for name in VARIANTS) < 1.03 < found["dm_error"]


@pytest.mark.slow
@pytest.mark.parametrize("unseen", [0, 1])
def test_items_that_were_never_shown_may_earn_anything(unseen):
    """The other two earn exactly 0.2 and 0.4, so that only the bias can put the truth outside."""
    action, click = np.tile([0, 1], 1500), np.tile([1, 1, 0, 1, 0, 0, 0, 0, 0, 0], 300)
    log = Log.from_arrays(np.zeros((3000, 0)), action, click, [0.5] * 3000, items=3)
    truth = 0.7 * 0.4 + 0.3 * unseen
    both = dualjax.compare(log, {"old": [1, 0, 0], "new": [0, 0.7, 0.3]}, periods=2)
    result = both.evaluations["new"]
    assert all(holds(estimate, truth) for estimate in result.estimates.values())
    gains = [*result.differences.values(), *(part.difference for part in result.periods)]
    assert all(holds(gain, truth - 0.3) for gain in gains) and holds(result.lift, truth / 0.3 - 1)
    assert holds(both.pairs[0].difference, truth - 0.2) and np.ptp(result.estimates["dr"]) < 0.4
    back = dualjax.compare(log, [[0, 0.7, 0.3], [1, 0, 0]], estimators=()).pairs[0]
    assert holds(back.difference, 0.2 - truth) and holds(back.lift, 0.2 / truth - 1)
    watched = evaluate(log, [0, 0.7, 0.3], estimators=(), sequential=True)
    assert holds(watched.sequence[-1].difference, truth - 0.3)


def test_lists_that_the_log_hardly_holds():
    """Of 40 random pages, one in 120 is the judged list."""
    found = coverage.list_coverage(4, 40)
    assert found["whole_list_ips"] == found["cascade_dr"] == 1


def test_the_candidates_of_a_tuning():
    log = shop(1, 4000, np.full(4, 0.25), [0.1, 0.1, 0.1, 0.3])
    [candidate] = dualjax.tune(log, ["best_item"], estimator="dm").to_frame().itertuples()
    assert holds(candidate, 0.3)


@pytest.mark.slow
def test_an_ab_test_of_a_few_users():
    world = sim.World()
    truth = sim.ab_test(world, "uniform", 10_000, seed=999)["uniform"].ctr
    arms = [sim.ab_test(world, "uniform", 6, seed=seed)["uniform"] for seed in range(100)]
    assert np.mean([holds(arm, truth) for arm in arms]) >= 0.88
    assert np.mean([arm.sampled_low <= truth <= arm.sampled_high for arm in arms]) >= 0.88
