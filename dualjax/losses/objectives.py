"""The papers' objectives that have more than one term."""

from dualjax.losses import terms
from dualjax.losses.compose import mix, weighted

poem = (terms.cb + weighted(terms.variance_penalty, "svp")).named("poem", svp=0.5)
log_poem = (terms.log_cb + weighted(terms.variance_penalty, "svp")).named("log_poem", svp=0.5)
dual_bandit = mix(terms.cb, terms.likelihood).named("dual_bandit", alpha=0.95)
log_dual_bandit = mix(terms.log_cb, terms.likelihood).named("log_dual_bandit", alpha=0.95)
pil_iml = (terms.log_cb + weighted(terms.imitation, "iml")).named("pil_iml", iml=0.05)
norm_poem = (terms.snips + weighted(terms.snips_penalty, "svp")).named("norm_poem", svp=0.5)
top_k = terms.top_k.named("top_k", k=5)
