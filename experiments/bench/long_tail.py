"""True click rates on a log with a long tail of items: python -m experiments.bench.long_tail

`auto` on every row, `auto` on a sample, and Vowpal Wabbit's logistic regression, tuned by its
progressive loss. Each picks one of 100 candidates, drawn from the whole catalogue.
"""

import argparse
import itertools
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from scipy import sparse, special

import dualjax
from dualjax.data import subsampling
from dualjax.io import condensing, large

N_EVENTS, N_ITEMS, N_FILES = 30_000_000, 100_000, 30
N_REQUESTS, N_CANDIDATES = 4000, 100
N_TASTES, N_BRANDS, N_COUNTRIES = 4, 200, 10
VW_GRID = list(itertools.product(("-l 0.03", "-l 0.1", "-l 0.5"), ("-q vi", "-q vi -q vd")))


class TailShop:
    """An item's appeal is mostly its own, and partly that of its features to each visitor."""

    def __init__(self, n_items: int) -> None:
        random = np.random.default_rng(0)
        self.traits = random.normal(size=(n_items, N_TASTES)).round(2)
        self.brand = random.integers(N_BRANDS, size=n_items)
        self.own = random.normal(0, 0.5, n_items) + random.normal(0, 0.2, N_BRANDS)[self.brand]
        self.liking = random.normal(0, 0.2, (N_COUNTRIES, N_BRANDS))
        self.popularity = special.softmax(-np.log(np.arange(n_items) + 20.0))

    @property
    def items(self) -> pd.DataFrame:
        frame = pd.DataFrame(self.traits).add_prefix("z").assign(brand=self.brand)
        return frame.assign(brand="b" + frame.brand.astype(str), item_id=frame.index)

    def visitors(self, n: int, random: np.random.Generator) -> pd.DataFrame:
        frame = pd.DataFrame(random.normal(size=(n, N_TASTES)).round(2)).add_prefix("x")
        names = [f"c{j}" for j in range(N_COUNTRIES)]
        return frame.assign(country=pd.Categorical(random.choice(names, n), names))

    def chance(self, visitors: pd.DataFrame, item: np.ndarray) -> np.ndarray:
        match = np.einsum("ij,ij->i", visitors.iloc[:, :N_TASTES], self.traits[item])
        liking = self.liking[visitors.country.cat.codes, self.brand[item]]
        return special.expit(self.own[item] + liking + 0.15 * match - 3.5)

    def log(self, n: int, seed: int) -> pd.DataFrame:
        visitors = self.visitors(n, random := np.random.default_rng([1, seed]))
        item = random.choice(len(self.own), n, p=self.popularity)
        click = (random.random(n) < self.chance(visitors, item)).astype(np.int8)
        return visitors.assign(item_id=item, click=click, propensity=self.popularity[item])

    def true_rate(self, pairs: pd.DataFrame, choice: np.ndarray) -> float:
        chance = self.chance(pairs, pairs.item_id.to_numpy()).reshape(N_REQUESTS, -1)
        return float(chance[np.arange(N_REQUESTS), choice].mean())

    def requests(self) -> pd.DataFrame:
        """A row for each candidate."""
        visitors = self.visitors(N_REQUESTS, random := np.random.default_rng(2))
        item = [random.choice(len(self.own), N_CANDIDATES, False) for _ in range(N_REQUESTS)]
        return visitors.loc[visitors.index.repeat(N_CANDIDATES)].assign(item_id=np.ravel(item))


def choices(policy: dualjax.Policy, pairs: pd.DataFrame) -> np.ndarray:
    place = pd.Index(policy.items).get_indexer(pairs.item_id)
    allowed = sparse.csr_array((place >= 0, (pairs.index, place)), (N_REQUESTS, policy.n_items))
    best = policy.recommend(pairs[::N_CANDIDATES].drop(columns="item_id"), allowed=allowed)
    return (pairs.item_id.to_numpy().reshape(N_REQUESTS, -1) == best).argmax(axis=1)


def append_vw(path: Path, shop: TailShop, rows: pd.DataFrame) -> None:
    item, words = rows.item_id.to_numpy(), [2 * rows.get("click", 0 * rows.item_id) - 1, " |v "]
    words += [rows.country, *(w for j in range(N_TASTES) for w in (f" x{j}:", rows[f"x{j}"]))]
    words += [" |i b", shop.brand[item]]
    words += [w for j in range(N_TASTES) for w in (f" z{j}:", shop.traits[item, j])]
    text = [
        w if isinstance(w, str) else pa.array(w).cast(pa.string()) for w in [*words, " |d i", item]
    ]
    lines = pa.table({"line": pc.binary_join_element_wise(*text, "")})
    with path.open("ab") as file:
        pyarrow.csv.write_csv(
            lines, file, pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
        )


def tuned_vw(folder: Path) -> tuple[np.ndarray, str]:
    from vowpalwabbit import Workspace

    def loss(number: int) -> float:
        files = f"-d {folder}/log.vw --cache_file {folder}/cache -f {folder}/{number}.model"
        flags = f"{files} --loss_function logistic -b 24 {' '.join(VW_GRID[number])}"
        with Workspace(flags, quiet=True) as learner:
            return float(learner.get_sum_loss())

    best = min(range(len(VW_GRID)), key=loss)
    Workspace(
        f"-t -i {folder}/{best}.model -d {folder}/asked.vw -p {folder}/p", quiet=True
    ).finish()
    scores = np.loadtxt(folder / "p").reshape(N_REQUESTS, -1)
    return scores.argmax(axis=1), " ".join(VW_GRID[best])


def write(folder: Path, shop: TailShop, n_events: int) -> None:
    (folder / "log").mkdir()
    for number in range(N_FILES):
        rows = shop.log(n_events // N_FILES, number)
        rows.to_parquet(folder / "log" / f"{number}.parquet")
        append_vw(folder / "log.vw", shop, rows)
    append_vw(folder / "asked.vw", shop, shop.requests())


def shrink_memory(times: int) -> None:
    """So that a smaller log is sampled and split as the full one is."""
    for module, names in (
        (condensing, ("WHOLE_CELLS", "HELD_CELLS")),
        (large, ("PART_CELLS", "SAMPLE_CELLS")),
        (subsampling, ("MAX_SAMPLED_EVENTS",)),
    ):
        for name in names:
            setattr(module, name, getattr(module, name) // times)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shrink", type=int, default=1, help="divides events, items and memory")
    if not 1 <= (times := parser.parse_args(argv).shrink) <= N_ITEMS // N_CANDIDATES:
        parser.error(f"--shrink must be from 1 to {N_ITEMS // N_CANDIDATES}")
    shrink_memory(times)
    pairs = (shop := TailShop(N_ITEMS // times)).requests()
    print(f"{N_EVENTS // times:,} events, {N_ITEMS // times:,} items")

    def report(name: str, choice: np.ndarray, start: float) -> None:
        seconds = time.process_time() - start
        print(f"{name:<44}{shop.true_rate(pairs, choice):7.2%}{seconds:7.0f} CPU s", flush=True)

    best = shop.chance(pairs, pairs.item_id.to_numpy()).reshape(N_REQUESTS, -1).argmax(axis=1)
    report("the best candidate", best, time.process_time())
    with tempfile.TemporaryDirectory() as name:
        write(folder := Path(name), shop, N_EVENTS // times)
        for is_sampled in (False, True):
            start, how = time.process_time(), {"parts": not is_sampled, "condense": is_sampled}
            policy = dualjax.fit(dualjax.read_log(folder / "log", items=shop.items, **how))  # type: ignore[arg-type]
            report(
                f"auto, {'a sample' if is_sampled else 'every row'}", choices(policy, pairs), start
            )
        start = time.process_time()
        choice, flags = tuned_vw(folder)
        report(f"Vowpal Wabbit, best of {len(VW_GRID)}: {flags}", choice, start)


if __name__ == "__main__":
    main()
