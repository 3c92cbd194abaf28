"""The default learner, and the parts that `dualjax.recipe` makes public."""
