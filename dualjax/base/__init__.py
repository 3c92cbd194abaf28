"""What every other folder leans on: errors, atomic files, archives and devices."""
