"""Finding overthinking in reasoning, and the words that go with it."""
