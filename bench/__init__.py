"""`make bench`: keysweep as a whole process beside the usual recipes, as ratios in one run."""
