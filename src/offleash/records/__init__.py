"""Problems, rollouts, and the files of a run."""
