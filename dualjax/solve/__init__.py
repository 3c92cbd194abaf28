"""The solvers: L-BFGS and Adam for any loss, and Newton's method for a posterior."""
