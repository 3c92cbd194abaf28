"""What is said to matter in the shop, against what its own formula says.

Run as a script, it measures the figures of docs/explaining.md.
"""

import numpy as np
import pytest

import dualjax
from dualjax import sim


def true_effects(shop, n=4000):
    """Each term of `Tastes.judge` by hand, as its deviation among a request's candidates."""
    truth, random = shop._tastes, np.random.default_rng(0)
    visitors, items = truth.draw_visitors(n, random), truth.items
    item = truth.draw_candidates(n, shop._n_old, 40, random)
    frame, (of_style, of_price, of_last) = visitors.frame, truth.strength
    segment, city, last = (frame[c].cat.codes.values for c in ("segment", "city", "last_category"))

    # The truth keeps only sums over an item's columns. Least squares takes them apart again.
    design = {c: np.eye(200)[items[c].cat.codes] for c in ("category", "brand")}
    design |= {"style": np.stack(items["style"]), "rating": items[["rating"]].fillna(4).values - 4}

    def by_column(values):
        weights = np.linalg.lstsq(np.hstack([*design.values()]), values)[0]
        cuts = np.cumsum([x.shape[1] for x in design.values()])[:-1]
        parts = {
            c: x @ w for (c, x), w in zip(design.items(), np.split(weights, cuts), strict=True)
        }
        return parts | {"item_id": values - sum(parts.values())}

    tastes = {"segment": truth.by_segment[segment], "city": truth.by_city[city]}
    numbers = {"age": (frame.age.fillna(42) - 42) / 12, "outdoors": frame.outdoors}
    numbers["fashion"] = frame.fashion
    tastes |= {
        c: np.outer(x, w) for (c, x), w in zip(numbers.items(), truth.by_interest, strict=True)
    }

    # [visitors, items] for each pair of columns.
    alone = by_column(truth.appeal)
    alone["item_id"] += truth.quality
    category = items.category.cat.codes.values
    tables = {
        (ours, theirs): of_style * taste @ traits.T
        for ours, taste in tastes.items()
        for theirs, traits in by_column(truth.traits).items()
    }
    tables["segment", "category"] += truth.affinity[segment][:, category]
    tables["last_category", "category"] = of_last * (last[:, None] == category)
    tables["income", "price"] = -of_price * abs(truth.log_price - 0.7 * visitors.wealth[:, None])

    sizes, alone["price"] = {}, 0
    for (ours, theirs), table in tables.items():
        alone[theirs] = alone[theirs] + table.mean(0)  # what all visitors share is the item's own
        sizes[f"{ours} × {theirs}"] = (
            np.take_along_axis(table - table.mean(0), item, 1).var(1).mean()
        )
    sizes |= {column: values[item].var(1).mean() for column, values in alone.items()}
    return {name: sizes[name] ** 0.5 for name in sorted(sizes, key=sizes.get, reverse=True)}


def places(shop, n_requests):
    """Where each of the five strongest true effects is named, counted from 1."""
    log = shop.simulate("retrieval", n_requests)
    named = dualjax.importance(dualjax.fit(log), log).to_frame().term.tolist()
    return {name: named.index(name) + 1 for name in [*true_effects(shop)][:5]}


@pytest.mark.slow
def test_the_five_strongest_true_effects_are_among_the_first_eight_named():
    assert max(places(sim.Shop(), 100_000).values()) <= 8


if __name__ == "__main__":
    for seed in (42, 101, 102, 103, 104, 105):
        print(seed, places(sim.Shop(seed=seed), 150_000))
