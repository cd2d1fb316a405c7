"""What answers a model between its turns. One turn with no answer is the simplest environment."""
