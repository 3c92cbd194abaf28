"""Learners that are more than one loss to minimise, and the models that other parts lean on."""
