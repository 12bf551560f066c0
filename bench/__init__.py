"""`make bench`: keysweep as a whole process beside the usual methods, as ratios in one run."""
