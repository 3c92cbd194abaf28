"""Methods that only the sweep knows: other people's tools, and `auto` with parts removed."""

import importlib.util

from dualjax.base.errors import InputError
from dualjax.fitting.method import Method, of_learner
from experiments.studies import ablation
from experiments.studies.default_peers import sklearn_ipw, vw_dr, vw_mtr
from experiments.studies.pair_peers import pair_boosted, pair_logistic, pair_vw
from experiments.studies.tuned_peers import boosted, classifier, ridge
from experiments.studies.tuned_vw import vowpal_wabbit

PACKAGES = {
    ridge: "sklearn",
    classifier: "sklearn",
    boosted: "lightgbm",
    vowpal_wabbit: "vowpalwabbit",
    sklearn_ipw: "sklearn",
    vw_mtr: "vowpalwabbit",
    vw_dr: "vowpalwabbit",
    pair_boosted: "lightgbm",
    pair_logistic: "sklearn",
    pair_vw: "vowpalwabbit",
}
RIVALS: dict[str, Method] = {
    learn.__name__: of_learner(learn) for learn in (*PACKAGES, *ablation.STEPS)
}


def check_installed(method: str) -> None:
    for peer, package in PACKAGES.items():
        if peer.__name__ == method and importlib.util.find_spec(package) is None:
            raise InputError(
                f"{method} needs the peers; run: pip install scikit-learn vowpalwabbit lightgbm"
            )
