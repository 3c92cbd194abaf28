"""dualjax."""
