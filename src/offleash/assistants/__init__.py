"""A second model that a run asks for judgements or summaries, at an endpoint or in this process."""
