"""Problems, rollouts and the files that hold them."""
